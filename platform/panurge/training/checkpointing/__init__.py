"""Saving, loading and averaging checkpoints."""
