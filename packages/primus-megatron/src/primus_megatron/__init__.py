"""Primus on megatron-core. It offers a command and an entry point, and no Python names."""
