"""Rotary position embeddings on one axis or three, alone or fused with the split of a QKV projection."""
