"""Causal depthwise convolution with SiLU."""
