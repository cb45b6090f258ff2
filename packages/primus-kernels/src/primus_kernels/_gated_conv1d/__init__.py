"""LFM2's short convolution, between its two gates."""
