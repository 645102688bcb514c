"""Prepared splits: decoded audio in FLAC shards, with an Arrow index."""
