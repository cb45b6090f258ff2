"""Moves tokens into expert order and back, with no wait for the host and no atomics."""
