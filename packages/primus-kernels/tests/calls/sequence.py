from functools import partial

import torch

from primus_kernels import (
    attention,
    causal_conv1d,
    gated_delta_rule,
    mamba2_mix,
    mamba2_scan,
    pre_gated_delta_rule,
)


def draw(device, real, *shapes):
    dtype = torch.bfloat16 if real else None
    return [(torch.rand(shape, device=device, dtype=dtype) / 8).requires_grad_() for shape in shapes]


def options(packed, device, tokens):
    cu_seqlens = torch.tensor([0, tokens // 3, tokens], device=device, dtype=torch.int32)
    return {"cu_seqlens": cu_seqlens if packed else None, "impl": "triton"}


def conv(device, tokens, real):
    channels = 1792 if real else 8
    inputs = draw(device, real, (2, tokens, channels), (channels, 4), channels)
    return partial(causal_conv1d, impl="triton"), inputs


def pre(device, tokens, real):
    key_heads, dim = (16, 128) if real else (1, 8)
    heads, keys = 2 * key_heads, key_heads * dim
    inputs = draw(device, real, (1, tokens, 6 * keys + 2 * heads), (4 * keys, 4), heads, heads)
    sizes = {"key_heads": key_heads, "key_dim": dim, "value_dim": dim}
    return partial(pre_gated_delta_rule, **sizes, **options(True, device, tokens)), inputs


def delta(dim, device, tokens, real):
    heads, dim = (32, dim) if real else (1, 8)
    rule = partial(gated_delta_rule, **options(True, device, tokens))
    inputs = draw(device, real, *[(1, tokens, heads, dim)] * 3, *[(1, tokens, heads)] * 2)
    return lambda q, k, v, g, beta: rule(q, k, v, g=-g, beta=beta), inputs


def mamba(device, tokens, real):
    heads, dim, state = (24, 64, 128) if real else (2, 8, 8)
    shapes = [(1, tokens, heads, dim), (1, tokens, heads), heads, *[(1, tokens, 1, state)] * 2, heads]
    return lambda x, dt, A, *rest: mamba2_scan(x, dt, -A, *rest, impl="triton"), draw(device, real, *shapes)


def mix(device, tokens, real):
    heads, dim, state = (32, 64, 128) if real else (2, 8, 8)
    convolved = heads * dim + 2 * state
    inputs = draw(device, real, (tokens, 2, convolved + heads * dim + heads), (convolved, 4), *[heads] * 3)
    function = partial(mamba2_mix, head_dim=dim, state_dim=state, impl="triton")
    return lambda projected, *rest: function(projected.transpose(0, 1), *rest), inputs


def attend(dim, packed, device, tokens, real, **variant):
    heads, dim = (16, dim) if real else (2, 8)
    function = partial(attention, **variant, **options(packed, device, tokens))
    inputs = draw(device, real, (1, tokens, heads, dim), *[(1, tokens, 2, dim)] * 2, heads)
    return lambda q, k, v, sinks: function(q, k, v, sinks=sinks), inputs


CALLS = {
    "causal_conv1d": conv,
    "pre_gated_delta_rule": pre,
    "gated_delta_rule": partial(delta, 128),
    "gated_delta_rule_portable": partial(delta, 60),  # a size that the Hopper kernels leave
    "mamba2_scan": mamba,
    "mamba2_mix": mix,
    "attention_plain": partial(attend, 64, False),
    "attention_packed": partial(attend, 128, True),
    "attention_wide": partial(attend, 256, True),
    "attention_window": partial(attend, 64, False, window=128),
    "attention_softcap": partial(attend, 128, True, softcap=30.0),
}
