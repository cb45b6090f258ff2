"""The gated delta rule and Mamba2's scan: one chunked recurrence, with or without the delta correction."""
