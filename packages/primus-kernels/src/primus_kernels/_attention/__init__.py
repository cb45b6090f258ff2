"""Causal attention with a sliding window, sinks, soft-capping and packed sequences."""
