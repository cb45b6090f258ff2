"""Every expert's MLP at once, on grouped matrix products."""
