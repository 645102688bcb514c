"""Scores a pulled model, a baseline or a hypothesis file, and compares two systems."""
