"""Job files: parsing, merging of overrides, validation, and expansion into configurations."""
