"""What the tests of every package share: a way to run commands, and an independent oracle."""
