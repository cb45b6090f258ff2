"""Weights in 4-bit NormalFloat, the format of QLoRA."""
