"""Linear layers whose matrix products run in FP8."""
