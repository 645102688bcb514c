"""The command line. Commands import their implementation when they run, so that startup does not load torch or Ray."""
