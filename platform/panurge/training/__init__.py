"""Training of one trial on its workers. Start reading at `loop`."""
