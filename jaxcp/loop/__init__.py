"""A run over the engine: its data and weights, the training loop, online runs, callbacks and reporting."""
