"""Driving and observing Megatron's `pretrain()`."""
