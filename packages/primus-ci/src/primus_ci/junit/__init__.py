"""`primus-ci junit`."""
