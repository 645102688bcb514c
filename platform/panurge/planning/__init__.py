"""Turns a configuration into trials: their data, starting weights, evaluation protocol and ids."""
