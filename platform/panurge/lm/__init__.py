"""N-gram language models: building them with KenLM, and tuning their decoding weights."""
