"""Parsers of the file formats that corpora use."""
