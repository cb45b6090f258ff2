import inspect
from functools import partial

import torch
import torch.nn.functional as F
from timing import OURS, Case, randn

from primus_kernels import causal_conv1d, mamba2_mix, mamba2_scan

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


def separate_ops(zxbcdt, conv_weight, A_log, dt_bias, D, *, head_dim, state_dim, groups, conv_bias):
    inner, states = len(D) * head_dim, groups * state_dim
    z, xBC, dt = zxbcdt.split([inner, inner + 2 * states, len(D)], -1)
    x, B, C = causal_conv1d(xBC, conv_weight, conv_bias).split([inner, states, states], -1)
    x, z = x.unflatten(-1, (-1, head_dim)), z.unflatten(-1, (-1, head_dim))
    B, C = B.unflatten(-1, (groups, -1)), C.unflatten(-1, (groups, -1))
    return mamba2_scan(x, F.softplus(dt.float() + dt_bias), -A_log.float().exp(), B, C, D), z


def build_mix(function, batch, length, heads, dim, groups, state):
    convolved = heads * dim + 2 * groups * state
    zxbcdt, weight = randn(batch, length, convolved + heads * (dim + 1)), randn(convolved, 4, std=0.5)
    mix = partial(function, head_dim=dim, state_dim=state, groups=groups)
    inputs = [zxbcdt, weight, *(randn(heads) for _ in range(3)), randn(convolved)]
    return lambda *tensors: mix(*tensors[:-1], conv_bias=tensors[-1]), inputs


def cases():
    mixes = {OURS: mamba2_mix, "our separate ops": separate_ops}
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
            "Mamba2 conv + scan",
            size,
            f"{batch} x {length} tokens, {heads} heads x {dim}, {groups} x state {state}",
            {name: partial(build_mix, function, *shape) for name, function in mixes.items()},
            bytes=(token_bytes * (channels + values), token_bytes * (2 * channels + 3 * values)),
        )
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
