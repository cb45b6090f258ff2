"""From an experiment to running workers."""
