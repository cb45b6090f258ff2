"""Primus on TorchTitan. It offers a command and an entry point, and no Python names."""
