"""Pretrained text models: causal LLMs, and the decoders of translation models."""
