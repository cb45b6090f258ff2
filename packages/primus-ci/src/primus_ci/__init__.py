"""Test selection and CI summaries for any repository."""

from primus_ci.cli import main

__all__ = ["main"]
