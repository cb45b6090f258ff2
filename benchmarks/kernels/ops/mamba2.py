import inspect
from functools import partial

import torch
import torch.nn.functional as F
from timing import OURS, Case, randn

from primus_kernels import causal_conv1d, mamba2_scan

# batch, length, heads, head size, groups, state size
SHAPES = {
    "target": (4, 4096, 32, 64, 1, 128),
    "small": (1, 1024, 32, 64, 1, 128),
    "awkward": (3, 5003, 30, 80, 5, 96),
}


def transformers_scan(x, dt, A, B, C, D):
    """What transformers runs without mamba-ssm."""
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    return inspect.unwrap(mamba2_chunk_scan)(x, dt, A, B, C, 128, D)


def build_scan(function, batch, length, heads, dim, groups, state):
    dt, A = torch.rand(batch, length, heads, device="cuda") / 10, -1 - torch.rand(heads, device="cuda")
    B, C = (randn(batch, length, groups, state) for _ in range(2))
    x, D = randn(batch, length, heads, dim), randn(heads)
    return function, [x, dt.requires_grad_(), A.requires_grad_(), B, C, D]


def fla_conv(x, weight, bias):
    from fla.modules.convolution import causal_conv1d

    return causal_conv1d(x, weight, bias, activation="silu")


def eager_conv(x, weight, bias):
    return F.silu(F.conv1d(x.mT, weight[:, None], bias, padding=3, groups=len(bias))[..., :-3]).mT


def build_conv(function, batch, length, channels):
    return function, [randn(batch, length, channels), randn(channels, 4, std=0.5), randn(channels)]


def cases():
    scans = {OURS: mamba2_scan, "transformers": transformers_scan}
    convs = {OURS: causal_conv1d, "fla": fla_conv, "eager": eager_conv}
    for size, shape in SHAPES.items():
        batch, length, heads, dim, groups, state = shape
        values, keys, token_bytes = heads * dim, 2 * groups * state, 2 * batch * length
        yield Case(
            "Mamba2 scan",
            size,
            f"{batch} x {length} tokens, {heads} heads x {dim}, {groups} x state {state}",
            {name: partial(build_scan, function, *shape) for name, function in scans.items()},
            bytes=(token_bytes * (2 * values + keys), token_bytes * (3 * values + 2 * keys)),
        )
        channels = values + keys
        yield Case(
            "causal conv + SiLU",
            size,
            f"{batch} x {length} tokens x {channels}",
            {
                name: partial(build_conv, function, batch, length, channels)
                for name, function in convs.items()
            },
            bytes=(2 * token_bytes * channels, 3 * token_bytes * channels),
        )
