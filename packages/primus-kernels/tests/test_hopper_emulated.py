"""Runs the CUDA kernels' own source on a CPU, with emulator/ptx.cuh in the place of Hopper's instructions.

That checks their indices, schedules and barriers. Only a GPU checks the instructions and the memory ordering.
"""

import ctypes
import runpy
import shutil
import struct
import subprocess
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

import pytest
import torch

from primus_kernels import attention, moe_experts, swiglu_mlp
from primus_kernels._attention import hopper
from primus_kernels._runtime import chips, nvrtc

HERE = Path(__file__).parent
ATTENTION, EXPERTS, MOE, BATCHING = (
    runpy.run_path(str(HERE / f"test_{op}.py"))
    for op in ("attention", "experts", "moe_mlp", "expert_batching")
)
ENTRY = """
#include "{source}"
extern "C" const char* launch(int blocks, int threads, const char* bytes, size_t count) {{
    static Arguments arguments;
    if ((count + 63) / 64 * 64 != sizeof arguments) return "arguments of the wrong size";
    memcpy(&arguments, bytes, count);
    return run_grid(blocks, threads, [] {{ {name}(arguments); }});
}}
"""
pytestmark = [
    pytest.mark.nightly,
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter for the other kernels"),
]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @cache
    def build(kernel):
        folder = tmp_path_factory.mktemp("emulated")
        for path in [*nvrtc._PACKAGE.glob("*/*.cu*"), *(HERE / "emulator").iterdir()]:
            shutil.copy(path, folder)
        (folder / "entry.cc").write_text(ENTRY.format(source=Path(kernel.source).name, name=kernel.name))
        defines = [f"-D{name}={value:d}" for name, value in kernel.defines]
        command = "g++ entry.cc -std=c++17 -O2 -march=native -fno-strict-aliasing -w -Wno-psabi -shared -fPIC"
        subprocess.run([*command.split(), *defines], cwd=folder, check=True)
        launch = ctypes.CDLL(str(folder / "a.out")).launch
        launch.restype = ctypes.c_char_p
        return launch

    return build


@pytest.fixture(autouse=True)
def emulated(compiled, monkeypatch):
    """A Hopper with two processors. Gives the settings of each kernel that has run."""
    ran = []

    def launch(kernel, blocks, arguments):
        ran.append(dict(kernel.defines))
        assert compiled(kernel)(blocks, kernel.threads, arguments, ctypes.c_size_t(len(arguments))) is None

    def encode(start, sizes, strides, rows, itemsize):
        assert all(each % 16 == 0 for each in (start, *strides))
        return struct.pack("11Q40x", start, sizes[0] * itemsize // 2, *sizes[1:], *strides, rows)

    monkeypatch.setattr(nvrtc.Kernel, "launch", launch)
    monkeypatch.setenv("PRIMUS_HOPPER_KERNELS", "1")
    monkeypatch.setattr(nvrtc, "_encode", encode)
    monkeypatch.setattr(chips, "_describe", lambda device: chips.Chip("interpreter", "sm_90", 32, 2))
    yield ran
    assert ran


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 40), (96, 128), (192, 128), (136, 256)])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "window"),
    [(2, 260, 260, None), (1, 150, 483, 170)],
    ids=["causal", "window"],
)
def test_attention(batch, queries, keys, window, dim, value_dim, assert_matches):
    # Eight heads, since each sink's gradient is one sum of terms of either sign.
    inputs = ATTENTION["draw"]("cpu", torch.float16, batch, queries, keys, 8, 1, dim, value_dim)
    ours = partial(ATTENTION["ours"], window=window, impl="triton")
    assert_matches(ours, partial(ATTENTION["oracle"], window=window), *inputs)


@pytest.mark.parametrize(("tiles", "launches"), [(0, 3), (25, 5)], ids=["recomputed", "in parts"])
def test_wide_attention_with_little_room(tiles, launches, emulated, assert_matches, monkeypatch):
    monkeypatch.setattr(hopper, "_STORED_BYTES", tiles * hopper._TILE_BYTES)
    inputs = ATTENTION["draw"]("cpu", torch.float16, 3, 200, 200, 1, 1, 192, 128)[:3]
    assert_matches(partial(attention, impl="triton"), ATTENTION["oracle"], *inputs)
    assert len(emulated) == launches


@pytest.mark.parametrize(
    ("dim", "lengths", "max_seqlen"),
    [*((dim, [0, 1, 270, 0, 65], None) for dim in (64, 128, 256)), (256, [192, 0, 129, 191, 192], 192)],
    ids=str,
)
def test_packed_attention(dim, lengths, max_seqlen, assert_matches):
    def one_by_one(*qkv):
        parts = zip(*(x.transpose(0, 1).split(lengths, 1) for x in qkv), strict=True)
        return torch.cat([ATTENTION["oracle"](*part) for part in parts], 1).transpose(0, 1)

    inputs = ATTENTION["draw"]("cpu", torch.float16, sum(lengths), 1, 1, 4, 2, dim, dim)[:3]
    packing = {"cu_seqlens": torch.tensor([0, *accumulate(lengths)]), "max_seqlen": max_seqlen}
    assert_matches(partial(attention, **packing, sequence_first=True, impl="triton"), one_by_one, *inputs)


def test_experts(emulated, assert_matches):
    inputs = EXPERTS["scaled"]("cpu", torch.float16, [285], [4], 72, 136)
    offsets = torch.tensor([150, 150, 151, 280], dtype=torch.int32)
    ours = partial(moe_experts, impl="triton")
    assert_matches(ours, EXPERTS["oracle"], *inputs, offsets, tolerance=1.5e-3)
    assert len(emulated) == 6


@pytest.mark.parametrize(("fp8", "width", "ffn"), [(False, 264, 264), (False, 72, 136), (True, 144, 80)])
def test_gathering_experts(fp8, width, ffn, assert_matches, assert_close):
    inputs, options = (
        MOE["problem"]("cpu", torch.float16, 150, 3, 3, width, ffn),
        {"impl": "triton", "fp8": fp8},
    )
    tolerance = MOE["FP8_TOLERANCE"] if fp8 else 1.5e-3
    assert_matches(partial(MOE["ours"], align=8, **options), MOE["oracle"], *inputs, tolerance=tolerance)
    MOE["check_buffers"](inputs, assert_close, tolerance, **options)


def test_an_epilogue_between_the_steps_of_a_long_sum(assert_matches):
    inputs = EXPERTS["scaled"]("cpu", torch.float16, [40], [5], 1224, 72)
    offsets = torch.tensor([1, 20, 21, 38, 40], dtype=torch.int32)
    assert_matches(partial(moe_experts, impl="triton"), EXPERTS["oracle"], *inputs, offsets, tolerance=1.5e-3)


def test_a_dense_mlp_in_clusters(emulated, assert_matches):
    inputs = EXPERTS["scaled"]("cpu", torch.float16, [700], [], 72, 392)
    assert_matches(partial(swiglu_mlp, impl="triton"), EXPERTS["dense_oracle"], *inputs, tolerance=1.5e-3)
    assert [settings["CLUSTER"] for settings in emulated] == [2, 2]


@pytest.mark.parametrize("fp8", [False, True])
def test_batched_expert_gradients(fp8, emulated, assert_close):
    tolerance = MOE["FP8_TOLERANCE"] if fp8 else 1.5e-3
    BATCHING["check_step"](
        "cpu", torch.float16, [70, 1, 65], (3, 4, 272, 144), assert_close, tolerance, fp8=fp8
    )
    assert sum("MICRO_BATCHES" in settings for settings in emulated) < 6
