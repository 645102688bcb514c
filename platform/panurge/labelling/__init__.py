"""Pseudo-labelling: makes a corpus from recordings on which two teacher models agree."""
