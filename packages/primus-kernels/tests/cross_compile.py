"""Compile the kernels of the example calls for one chip, with no GPU: `cross_compile.py ARCH [FILE...]`.

The ops run as usual on CPU tensors, with the chip's launch settings, but each launch stops once Triton has
compiled it. Prints one JSON object.
"""

import json
import os
import runpy
import sys
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)
os.environ.setdefault("PRIMUS_HOPPER_KERNELS", "1")

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from primus_kernels._runtime import chips, dispatch, nvrtc

# Each chip with Triton's name for it and the bytes of shared memory that one program may use.
CHIPS = {
    "sm_90": (chips.Chip("nvidia", "sm_90", 32, 132), GPUTarget("cuda", 90, 32), 232448),
    "sm_100": (chips.Chip("nvidia", "sm_100", 32, 148), GPUTarget("cuda", 100, 32), 232448),
    "gfx942": (chips.Chip("amd", "gfx942", 64, 304), GPUTarget("hip", "gfx942", 64), 65536),
    "gfx950": (chips.Chip("amd", "gfx950", 64, 256), GPUTarget("hip", "gfx950", 64), 163840),
}


class AbsentDevice:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def run_all(calls, tokens):
    for build in calls.values():
        function, inputs = build(torch.device("cpu"), tokens, True)
        attached = [y for y in tree_leaves(function(*inputs)) if torch.is_tensor(y) and y.requires_grad]
        torch.autograd.backward(attached, [torch.ones_like(y) for y in attached])


def never_reached(launched):
    """This package's Triton functions that were neither launched nor called by one that was."""
    modules = [module for name, module in sys.modules.items() if name.startswith("primus_kernels")]
    defined = {
        value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)
    }
    reached, pending = set(), list(launched)
    while pending:
        kernel = pending.pop()
        reached.add(kernel)
        named = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
        pending += [value for value in named if isinstance(value, JITFunction) and value not in reached]
    return sorted(
        kernel.fn.__name__ for kernel in defined - reached if kernel.module.startswith("primus_kernels")
    )


def main(arch, *files):
    chip, target, shared_limit = CHIPS[arch]
    triton.runtime.driver.set_active(AbsentDevice(target))
    chips._describe = lambda device: chip
    dispatch.INTERPRETED = True  # lets impl="triton" take CPU tensors
    binaries, run = {}, JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        binary = run(kernel, *args, warmup=True, **kwargs)
        binaries[binary.hash] = kernel, binary
        return binary

    JITFunction.run, assembled = compile_only, {}
    nvrtc.Kernel.launch = lambda kernel, *_: assembled.update({kernel: nvrtc.build(kernel)[1]})
    nvrtc._encode = lambda *_: bytes(128)
    # No value is read, and on a CPU without FP8 instructions this GEMM takes minutes.
    torch._scaled_mm = lambda a, b, *_, out_dtype, **__: torch.empty(len(a), b.size(1), dtype=out_dtype)
    paths = files or sorted(Path(__file__).with_name("calls").glob("*.py"))
    calls = {name: build for path in paths for name, build in runpy.run_path(str(path))["CALLS"].items()}
    run_all(calls, 256)
    first, first_assembled = dict(binaries), set(assembled)
    run_all(calls, 131)
    kernels = [
        {
            "name": binary.name,
            "shared": binary.metadata.shared,
            "threads": binary.metadata.num_warps * chip.warp_size,
            "bytes": len(binary.kernel),
        }
        for _, binary in first.values()
    ]
    report = {
        "shared_limit": shared_limit,
        "kernels": kernels,
        "recompiled": [binary.name for key, (_, binary) in binaries.items() if key not in first]
        + [kernel.name for kernel in assembled.keys() - first_assembled],
        "assembled": [{"name": kernel.name, "report": report} for kernel, report in assembled.items()],
        "never_reached": never_reached(kernel for kernel, _ in first.values()),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
