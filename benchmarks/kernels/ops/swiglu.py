from functools import partial

import torch
from timing import OURS, Case, randn
from torch.nn.functional import silu

from primus_kernels import swiglu, swiglu_mlp

SHAPES = {"target": (16384, 8192), "small": (2048, 768), "awkward": (30001, 2880)}
MLP_SHAPES = {"target": (16384, 2048, 8192), "awkward": (10001, 3584, 18944)}


def eager(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


def build(function, rows, width):
    return function, [randn(rows, 2 * width)]


def liger(gate_up):
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    return LigerFusedGateUpSiLUMulFunction.apply(gate_up)


def apart(x, gate_up, down):
    return swiglu(x @ gate_up.T) @ down.T


def mlp(function, rows, width, ffn):
    return function, [randn(rows, width), randn(2 * ffn, width, std=0.02), randn(width, ffn, std=0.02)]


def cases():
    for size, (rows, width, ffn) in MLP_SHAPES.items():
        functions, flops = {OURS: swiglu_mlp, "cuBLAS and our SwiGLU": apart}, 6 * rows * width * ffn
        contenders = {name: partial(mlp, function, rows, width, ffn) for name, function in functions.items()}
        yield Case("SwiGLU MLP", size, f"{rows} x {width}, FFN {ffn}", contenders, flops=(flops, 2 * flops))
    for size, (rows, width) in SHAPES.items():
        contenders = {
            OURS: partial(build, swiglu, rows, width),
            "Liger": partial(build, liger, rows, width),
            "compiled": partial(build, torch.compile(eager), rows, width),
            "eager": partial(build, eager, rows, width),
        }
        half = rows * width * 2
        yield Case("SwiGLU", size, f"{rows} x {width}", contenders, bytes=(3 * half, 5 * half))
