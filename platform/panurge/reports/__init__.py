"""Renders results as terminal text, HTML, CSV, Markdown, LaTeX and TensorBoard events."""
