"""Launch settings by architecture.

Settings are fixed rules rather than autotuned: the first step is as fast as the rest, a new length compiles
nothing, and every run sums in the same order.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Chip:
    vendor: str  # "nvidia", "amd" or "interpreter"
    arch: str  # such as "sm_90" or "gfx942"
    warp_size: int
    processors: int  # streaming multiprocessors or compute units

    def select(self, settings: Mapping[str, T]) -> T:
        """Return the entry for this architecture, else for its vendor, else the one called "default"."""
        if self.arch in settings:
            return settings[self.arch]
        return settings[self.vendor if self.vendor in settings else "default"]

    def warps(self, elements: int, per_thread: int = 8) -> int:
        """Warps for a block of `elements`, giving each thread about `per_thread`; at most 1,024 threads."""
        threads = min(max(elements // per_thread, self.warp_size), 1024)
        return next_power_of_2(threads // self.warp_size)


# Few processors, so that tests on small inputs still send each program round its loop several times.
_INTERPRETER = Chip("interpreter", "interpreter", warp_size=32, processors=2)


def chip_of(tensor: torch.Tensor) -> Chip:
    return _describe(tensor.device)


def chip_at(device: torch.device) -> Chip:
    return _describe(device)


@functools.cache
def _describe(device: torch.device) -> Chip:
    if device.type != "cuda":
        return _INTERPRETER
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Chip("amd", card.gcnArchName.split(":")[0], card.warp_size, card.multi_processor_count)
    return Chip("nvidia", f"sm_{card.major}{card.minor}", card.warp_size, card.multi_processor_count)


# Triton's functions of these names cost microseconds a call, which adds up over the launches of a step.
def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 1 else 1


def cdiv(a: int, b: int) -> int:
    return -(-a // b)
