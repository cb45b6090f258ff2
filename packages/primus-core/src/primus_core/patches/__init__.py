"""Named changes to an engine."""
