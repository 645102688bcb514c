"""Locates and reads pretrained weights."""
