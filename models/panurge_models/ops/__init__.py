"""Operators on packed sequences. This package selects the kernel for each device; models do not."""
