"""A Mamba2 mixer from its input projection to the end of its scan."""
