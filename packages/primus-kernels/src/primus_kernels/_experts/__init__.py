"""Every expert's MLP at once, on grouped GEMMs."""
