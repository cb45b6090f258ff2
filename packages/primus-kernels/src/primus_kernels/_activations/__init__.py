"""The MLP activations other than SwiGLU."""
