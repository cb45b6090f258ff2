"""Linear layers whose matmuls run in FP8."""
