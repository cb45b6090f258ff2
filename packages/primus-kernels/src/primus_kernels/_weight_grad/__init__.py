"""Weight gradients added to an fp32 buffer by the matrix product that computes them."""
