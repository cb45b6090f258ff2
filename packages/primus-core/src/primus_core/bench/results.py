"""A sweep's results: `results.json`, and the tables made from it."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from primus_core.errors import ConfigError
from primus_core.files import shown, write_whole
from primus_core.report.tables import csv_table, markdown_table
from primus_core.terminal import print_table

FORMAT_VERSION = 1
FILE = "results.json"
# For each column of the table: its field, its format, and a factor for its unit.
_FIGURES = {
    "step ms": ("step_seconds", "{:,.1f}", 1000),
    "spread": ("spread", "±{:.1%}", 1),
    "tokens/s": ("tokens_per_second", "{:,.0f}", 1),
    "TFLOP/s": ("tflops", "{:.3g}", 1),
    "MFU": ("mfu", "{:.1%}", 1),
    "GiB": ("peak_memory", "{:.1f}", 2**-30),
    "loss": ("loss", "{:.4f}", 1),
    "change": ("change", "{:+.1%}", 1),
}


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    """`ok`, `regressed`, `failed`, `out of memory`, `refused`, `interrupted` or `not run`."""
    cause: str | None = None
    device: str | None = None
    step_seconds: float | None = None
    spread: float | None = None
    timed_steps: int | None = None
    tokens_per_second: float | None = None
    tflops: float | None = None
    mfu: float | None = None
    peak_memory: int | None = None
    loss: float | None = None
    change: float | None = None
    """In tokens/s, against the baseline."""
    folder: str | None = None
    fingerprint: str | None = None

    @property
    def measured(self) -> bool:
        return self.tokens_per_second is not None

    def against(self, baseline: "Result | None", tolerance: float) -> "Result":
        if self.tokens_per_second is None:
            return self
        plain = replace(self, status="ok", cause=None, change=None)
        if not (baseline and baseline.tokens_per_second):
            return plain
        if baseline.device != self.device:
            return replace(plain, status="refused", cause=f"the baseline ran on {baseline.device}")
        change = self.tokens_per_second / baseline.tokens_per_second - 1
        if change >= -tolerance:
            return replace(plain, change=change)
        cause = f"{-change:.1%} slower than the baseline's {baseline.tokens_per_second:,.0f} tokens/s"
        return replace(plain, change=change, status="regressed", cause=cause)


def read_results(path: Path) -> dict[str, Result]:
    path, known = path / FILE if path.is_dir() else path, {field.name for field in fields(Result)}
    try:
        stored = json.loads(path.read_text())
        if stored["version"] > FORMAT_VERSION:
            raise ConfigError(f"{shown(path)} was written by a newer Primus. Upgrade primus-core.")
        return {
            run["name"]: Result(**{key: run[key] for key in known & run.keys()}) for run in stored["runs"]
        }
    except OSError as error:
        raise ConfigError(f"cannot read {shown(path)}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{shown(path)} does not hold the results of a sweep") from error


def write_results(folder: Path, results: list[Result]) -> None:
    for name, text in ((FILE, as_json), ("results.csv", as_csv), ("results.md", as_markdown)):
        write_whole(folder / name, text(results) + "\n")


def as_json(results: list[Result]) -> str:
    return json.dumps({"version": FORMAT_VERSION, "runs": [asdict(each) for each in results]}, indent=2)


def as_csv(results: list[Result]) -> str:
    header = [field.name for field in fields(Result) if field.name != "fingerprint"]
    return csv_table(header, [[getattr(each, name) for name in header] for each in results])


def as_markdown(results: list[Result]) -> str:
    header, rows = _table(results)
    rows = [[*row, each.cause or ""] for row, each in zip(rows, results, strict=True)]
    return markdown_table([*header, "cause"], rows, right=range(3, len(header)))


def print_results(results: list[Result]) -> None:
    header, rows = _table(results)
    print_table(header, rows, right=range(3, len(header)))
    for each in results:
        if each.cause:
            print(f"\n{each.name}: {each.cause}")


def _table(results: list[Result]) -> tuple[list[str], list[list[str]]]:
    def cell(value: float | None, form: str, scale: float) -> str:
        return "-" if value is None else form.format(value * scale)

    header = ["run", "status", "device", *_FIGURES]
    rows = [
        [each.name, each.status, each.device or "-"]
        + [cell(getattr(each, field), form, scale) for field, form, scale in _FIGURES.values()]
        for each in results
    ]
    columns = len(header) - all(each.change is None for each in results)
    return header[:columns], [row[:columns] for row in rows]
