"""What core keeps beside an engine's checkpoint, and how it checks one."""
