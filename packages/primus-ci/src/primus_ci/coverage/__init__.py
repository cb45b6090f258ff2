"""`primus-ci coverage`."""
