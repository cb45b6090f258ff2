"""Values as the user wrote them, and where. Knows nothing of an experiment's keys."""
