"""test_frozen_layer.py on a CPU, through test_hopper_emulated.py's emulator."""

import runpy
from pathlib import Path

import pytest
import torch

from primus_kernels._frozen_layer.hopper import Residual
from primus_kernels._runtime import nvrtc

EMULATOR, TESTS = (
    runpy.run_path(str(Path(__file__).with_name(f"test_{name}.py")))
    for name in ("hopper_emulated", "frozen_layer")
)
globals().update(
    {name: each for name, each in TESTS.items() if name.startswith(("test_", "draw", "shape", "fp8"))}
)
compiled, emulated, pytestmark = (EMULATOR[name] for name in ("compiled", "emulated", "pytestmark"))


@pytest.mark.parametrize("head_dim", [64, 128])
def test_no_epilogue_spills(draw, fp8, head_dim, emulated, monkeypatch):
    monkeypatch.setattr(nvrtc.Kernel, "launch", lambda kernel, *_: emulated.append(nvrtc.build(kernel)[1]))
    stream, shapes = Residual(draw(8, 4096).bfloat16(), 1e-5), [(6 * head_dim, 4096), (4096, 3 * head_dim)]
    weight, down = (TESTS["held"](draw(*each).bfloat16(), fp8) for each in shapes)
    stream.add_linear(stream.normed_swiglu(weight), down)
    stream.normed_qkv(weight, torch.ones(8, head_dim // 2, 2), 4, 1, draw(2, head_dim).bfloat16())
    assert [" 0 bytes spill stores" in each and "Performance Loss" not in each for each in emulated] == [
        True
    ] * 3
