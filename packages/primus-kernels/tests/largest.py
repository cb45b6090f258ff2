"""The ops whose shared memory grows with a size, at the largest that the docs allow. For `cross_compile.py`."""

from functools import partial

import torch

import primus_kernels as pk


def draw(*shapes):
    return [torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def attend(device, tokens, real):
    inputs = draw((1, tokens, 8, 256), *[(1, tokens, 2, 256)] * 2)
    return partial(pk.attention, impl="triton"), inputs


def delta(device, tokens, real):
    inputs = draw(*[(1, tokens, 2, 256)] * 3, *[(1, tokens, 2)] * 2)
    return lambda q, k, v, g, beta: pk.gated_delta_rule(q, k, v, g=g, beta=beta, impl="triton"), inputs


def mamba(device, tokens, real):
    inputs = draw((1, tokens, 2, 256), (1, tokens, 2), 2, *[(1, tokens, 1, 256)] * 2, 2)
    return partial(pk.mamba2_scan, impl="triton"), inputs


CALLS = {call.__name__: call for call in (attend, delta, mamba)}
