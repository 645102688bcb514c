"""Loads a pulled model and decodes audio with it."""
