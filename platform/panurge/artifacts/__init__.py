"""Stored models: selection, export, listing and garbage collection."""
