"""Running a trained model in transformers: for answers, and for lm-evaluation-harness."""
