"""Where this command runs: its machine, and its rank in a job."""
