"""Runs one job from start to end: preflight, registration, the sweep's rounds, and submission to a cluster."""
