"""`primus-ci runtime`."""
