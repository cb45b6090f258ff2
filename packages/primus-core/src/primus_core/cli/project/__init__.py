"""`primus project`: a module for each of its commands."""
