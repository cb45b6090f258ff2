"""The model: Megatron's own, with the tuned pieces plugged into its layer spec."""
