"""`primus report`."""

import os
from argparse import Namespace
from pathlib import Path

from primus_core.errors import ConfigError
from primus_core.events import FILE as EVENTS
from primus_core.files import shown, write_whole
from primus_core.report.history import History
from primus_core.report.page import page
from primus_core.settings.layers import absolute


def report(arguments: Namespace) -> None:
    target = absolute(arguments.to, Path.cwd())
    if target.suffix not in (".html", ".htm"):
        raise ConfigError(f"--to: expected a name that ends in .html, got {arguments.to}")
    folders = list(dict.fromkeys(run for name in arguments.runs for run in _runs(absolute(name, Path.cwd()))))
    base = os.path.commonpath([folder.parent for folder in folders])
    # A folder's name need not be valid UTF-8.
    names = [os.fsencode(folder.relative_to(base)).decode(errors="replace") for folder in folders]
    write_whole(target, page(dict(zip(names, map(History.read, folders), strict=True))))
    print(f"Wrote {shown(target)}, with {len(folders)} run{'s' * (len(folders) > 1)}.")


def _runs(folder: Path) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for all of them."""
    inside = [] if (folder / EVENTS).exists() else sorted(path.parent for path in folder.glob(f"*/{EVENTS}"))
    return inside or [folder]
