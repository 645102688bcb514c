"""Which utterances make each update, and how they reach the device."""
