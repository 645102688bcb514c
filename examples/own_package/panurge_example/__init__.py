"""A model kind and an encoder that live outside Panurge. docs/extending.md walks through them."""
