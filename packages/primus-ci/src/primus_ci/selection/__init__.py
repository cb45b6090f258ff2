"""`primus-ci select-tests`."""
