"""Audio decoding, chunking and batching."""
