"""From an experiment to MaxText's settings."""
