"""Weight gradients added to an fp32 buffer by the matmul that computes them."""
