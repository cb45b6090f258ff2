"""The model's tensors, as MaxText holds them."""
