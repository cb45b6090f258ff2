"""Ours and Liger compute the gradients during the forward, so only forward + backward compares."""

from functools import partial

import torch
from timing import OURS, Case, randn
from torch.nn.functional import cross_entropy, linear

from primus_kernels import linear_cross_entropy

SHAPES = {"target": (16384, 2048, 128256), "small": (2048, 576, 49152), "awkward": (9001, 1600, 50257)}


def eager(hidden, weight, target):
    return cross_entropy(linear(hidden, weight).float(), target)


def liger(hidden, weight, target, **options):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden, weight, target, **options)


def build(function, tokens, width, vocab):
    target = torch.randint(vocab, (tokens,), device="cuda")
    return function, [randn(tokens, width), randn(vocab, width, std=0.02), target]


def cases():
    for size, shape in SHAPES.items():
        functions = {
            OURS: linear_cross_entropy,
            "compiled": torch.compile(eager),
            "Liger": liger,
            "Liger, large chunks": partial(liger, chunk_mem_const=16),
            "eager": eager,
        }
        contenders = {name: partial(build, function, *shape) for name, function in functions.items()}
        flops = 2 * shape[0] * shape[1] * shape[2]
        yield Case(
            "linear cross-entropy",
            size,
            " x ".join(map(str, shape)),
            contenders,
            flops=(flops, 2 * flops),
        )
