"""Ray: connections, placement, and launchers for Tune, Train and Data. No other package imports Ray."""
