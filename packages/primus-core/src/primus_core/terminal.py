"""Output that suits a terminal when there is one, and a log when there is not."""

import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> None:
    """`right` lists the columns of numbers."""
    # By hand, because importing rich would take a sixth of the time that a quick command has.
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    indent = sum(widths[:-1]) + 2 * (len(widths) - 1)
    room = shutil.get_terminal_size().columns - indent if sys.stdout.isatty() else 0
    for row in (header, *rows):
        cells = [(str.rjust if at in right else str.ljust)(cell, widths[at]) for at, cell in enumerate(row)]
        if 20 <= room < len(row[-1]):
            cells[-1] = ("\n" + " " * indent).join(textwrap.wrap(row[-1], room))
        print("  ".join(cells).rstrip())


@contextmanager
def byte_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Progress on standard error: a bar, or a line every ten seconds."""
    if sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        name = progress.TextColumn("{task.description}", markup=False)
        rest = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
        with progress.Progress(name, progress.BarColumn(), *rest, console=Console(stderr=True)) as bar:
            task = bar.add_task(title, total=total)
            yield lambda count: bar.advance(task, count)
        return
    print(f"{title} ({total / 1e6:,.1f} MB)", file=sys.stderr)
    done, due = 0, time.monotonic() + 10

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if time.monotonic() > due:
            due += 10
            print(f"{title}: {done / max(total, 1):.0%}", file=sys.stderr)

    yield advance


def count(number: float) -> str:
    """8.03B, 135M, 52.3K."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"
