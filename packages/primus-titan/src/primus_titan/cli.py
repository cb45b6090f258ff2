"""`primus-titan`."""

from primus_core import backend


def main() -> int:
    return backend.main(backend="titan")
