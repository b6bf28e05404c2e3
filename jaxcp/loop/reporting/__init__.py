"""What users see: the console, the summary of a run, plots, TensorBoard and Weights & Biases."""
