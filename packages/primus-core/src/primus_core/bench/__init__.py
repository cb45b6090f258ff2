"""Measuring speed: sweeps of whole runs, and the operations of one model."""
