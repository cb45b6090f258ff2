"""Experiment files: reading, merging and checking them."""
