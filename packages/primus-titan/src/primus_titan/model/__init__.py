"""TorchTitan's model, given our shapes, weights, kernels and layouts."""
