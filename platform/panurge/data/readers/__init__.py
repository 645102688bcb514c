"""One reader for each corpus layout. `panurge.data.registry` lists them."""
