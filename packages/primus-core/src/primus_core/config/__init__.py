"""The schema of an experiment file, and what follows from it alone."""
