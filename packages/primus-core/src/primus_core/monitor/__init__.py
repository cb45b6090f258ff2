"""Following a run's events: the console, TensorBoard and Weights & Biases."""
