"""Test passes that size, time or verify training without changing a trial's weights."""
