"""The records that trials store, metrics, and statistical tests. It imports neither torch nor Ray."""
