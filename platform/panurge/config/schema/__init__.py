"""The keys of job files, as pydantic models."""
