from functools import partial

import torch
from timing import OURS, Case, randn
from torch.nn.functional import rms_norm

from primus_kernels import add_rms_norm

SHAPES = {"target": (32768, 4096), "small": (2048, 1024), "awkward": (30001, 2880)}


def eager(x, residual, weight):
    total = x + residual
    return rms_norm(total, weight.shape, weight, 1e-6), total


def liger(x, residual, weight):
    from liger_kernel.transformers.functional import liger_fused_add_rms_norm

    return liger_fused_add_rms_norm(x, residual, weight, 1e-6)


def build(function, rows, width):
    return function, [randn(rows, width), randn(rows, width), randn(width)]


def cases():
    for size, (rows, width) in SHAPES.items():
        functions = {OURS: add_rms_norm, "Liger": liger, "compiled": torch.compile(eager), "eager": eager}
        contenders = {name: partial(build, function, rows, width) for name, function in functions.items()}
        moved = 4 * rows * width * 2
        yield Case("residual add + RMSNorm", size, f"{rows} x {width}", contenders, bytes=(moved, moved))
