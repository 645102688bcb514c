"""One update of the weights: forward and backward passes, ZeRO and Adam."""
