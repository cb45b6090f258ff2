"""One finding."""

from dataclasses import dataclass
from typing import Literal

type Status = Literal["pass", "warn", "fail"]

GIB = 2**30


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    found: str
    remedy: str = ""
    node: str | None = None
    """None for what concerns the whole job."""


def judged(name: str, found: str, remedy: str, *, fail: bool = False, warn: bool = False) -> Check:
    return (
        Check(name, "fail" if fail else "warn", found, remedy) if fail or warn else Check(name, "pass", found)
    )


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"
