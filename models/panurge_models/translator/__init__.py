"""Speech translation: a Transformer decoder above an encoder."""
