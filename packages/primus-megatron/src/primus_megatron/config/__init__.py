"""From an experiment to Megatron's settings. Only `schema` imports the engine."""
