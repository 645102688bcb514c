"""Decides which configurations train, with how many seeds and for how long."""
