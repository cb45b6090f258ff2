"""Primus on megatron-core. It offers a command and an entry point, and no Python names."""

__all__: list[str] = []
