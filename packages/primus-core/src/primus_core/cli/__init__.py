"""The `primus` command. Each subcommand's module is imported only when it runs."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from primus_core.cli.parser import parse
from primus_core.errors import PrimusError


def main(argv: Sequence[str] | None = None, *, backend: str | None = None) -> int:
    """Run a command line and return its exit code. `backend` makes it `primus-<backend>`."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        # An ASCII locale must not end a run over a name that it cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv, backend)
        module, function = arguments.handler.split(":")
        status: int | None = getattr(import_module(f"primus_core.cli.{module}"), function)(arguments)
        sys.stdout.flush()
    except PrimusError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status or 0
