"""Corpora: reading their layouts into utterances, validating them, and preparing shards."""
