from functools import partial

import torch
from timing import OURS, Case, randn
from torch.nn.functional import silu

from primus_kernels import swiglu

SHAPES = {"target": (16384, 8192), "small": (2048, 768), "awkward": (30001, 2880)}


def eager(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


def build(function, rows, width):
    return function, [randn(rows, 2 * width)]


def liger(gate_up):
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    return LigerFusedGateUpSiLUMulFunction.apply(gate_up)


def cases():
    for size, (rows, width) in SHAPES.items():
        contenders = {
            OURS: partial(build, swiglu, rows, width),
            "Liger": partial(build, liger, rows, width),
            "compiled": partial(build, torch.compile(eager), rows, width),
            "eager": partial(build, eager, rows, width),
        }
        half = rows * width * 2
        yield Case("SwiGLU", size, f"{rows} x {width}", contenders, bytes=(3 * half, 5 * half))
