"""From an experiment to TorchTitan's settings. Only `schema` imports the engine."""
