"""Named, reversible changes to an engine."""
