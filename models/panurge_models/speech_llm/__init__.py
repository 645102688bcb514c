"""A causal LLM that is prompted with projected speech."""
