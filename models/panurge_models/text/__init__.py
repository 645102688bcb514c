"""Text normalisation, language codes and subword vocabularies."""
