"""The recurrence's CUDA kernels on a CPU, through test_hopper_emulated.py's emulator."""

import runpy
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest
import torch

from primus_kernels._recurrence import hopper

EMULATOR, RECURRENCE = (
    runpy.run_path(str(Path(__file__).with_name(f"test_{name}.py")))
    for name in ("hopper_emulated", "recurrence")
)
compiled, emulated, pytestmark = (EMULATOR[name] for name in ("compiled", "emulated", "pytestmark"))


@pytest.fixture(autouse=True)
def _short_segments(monkeypatch):
    monkeypatch.setattr(hopper, "SEGMENT", 3)


@RECURRENCE["OPS"]
@pytest.mark.parametrize("shape", [(2, 290, 1, 2, 96, 72), (1, 40, 1, 2, 40, 136)], ids=str)
def test_matches_the_recurrence(op, oracle, draw, shape, assert_matches):
    assert_matches(partial(op, impl="triton"), oracle, *draw("cpu", torch.float16, *shape))


@RECURRENCE["OPS"]
def test_nothing_crosses_a_boundary(op, oracle, draw, assert_matches):
    starts = [0, *accumulate([0, 1, 200, 0, 64, 195])]
    packed = partial(op, cu_seqlens=torch.tensor(starts), impl="triton")
    assert_matches(
        packed, partial(oracle, starts=starts), *draw("cpu", torch.float16, 1, starts[-1], 2, 2, 128, 64)[:5]
    )
