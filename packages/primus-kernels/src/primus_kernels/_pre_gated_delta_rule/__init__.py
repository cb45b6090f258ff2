"""Everything between the input projection of a gated delta net and its recurrence."""
