"""Memory, speed and the best layout of an experiment, worked out with no GPU."""
