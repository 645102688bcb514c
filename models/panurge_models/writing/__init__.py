"""What autoregressive model kinds share: the base head and settings, frame stacking, beam search and ensembles."""
