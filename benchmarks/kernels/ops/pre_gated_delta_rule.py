from functools import partial

import torch
import torch.nn.functional as F
from timing import OURS, Case, randn

from primus_kernels import pre_gated_delta_rule

# batch, length, key heads, value heads, key size, value size
SHAPES = {
    "target": (2, 8192, 16, 32, 128, 128),
    "small": (1, 1024, 16, 32, 128, 128),
    "awkward": (3, 5003, 10, 30, 96, 192),
}


def ours(x, weight, A_log, dt_bias, **sizes):
    return pre_gated_delta_rule(x.transpose(0, 1), weight, A_log, dt_bias, **sizes)


def megatron(x, weight, A_log, dt_bias, key_heads, key_dim, value_dim):
    """Its backward needs the compiled causal-conv1d package, so only the forward is timed."""
    from megatron.core.fusions.fused_pre_gated_delta_rule import _triton_pre_gated_delta_rule_forward

    with torch.no_grad():
        outputs = _triton_pre_gated_delta_rule_forward(
            x, weight[:, None], A_log, dt_bias, num_key_heads=key_heads, num_value_heads=len(A_log),
            key_head_dim=key_dim, value_head_dim=value_dim,
        )  # fmt: skip
    return outputs[0]


def unfused(x, weight, A_log, dt_bias, key_heads, key_dim, value_dim):
    """fla's convolution and norm, with PyTorch between them."""
    from fla.modules.convolution import causal_conv1d
    from fla.modules.l2norm import l2norm

    heads = len(A_log)
    qkv, z, b, a = x.transpose(0, 1).split([len(weight), heads * value_dim, heads, heads], -1)
    qkv, _ = causal_conv1d(qkv, weight, activation="silu")
    qk, v = qkv.split([2 * key_heads * key_dim, heads * value_dim], -1)
    qk = l2norm(qk.unflatten(-1, (-1, key_dim)).contiguous())
    q, k = (part.repeat_interleave(heads // key_heads, 2) for part in qk.chunk(2, 2))
    v, z = v.unflatten(-1, (heads, value_dim)).contiguous(), z.unflatten(-1, (heads, value_dim))
    return q, k, v, z, b.float().sigmoid(), -A_log.exp() * F.softplus(a.float() + dt_bias)


def build(function, batch, length, key_heads, heads, key_dim, value_dim):
    channels = 2 * key_heads * key_dim + heads * value_dim
    x, weight = randn(length, batch, channels + heads * (value_dim + 2)), randn(channels, 4, std=0.5)
    decay = [randn(heads, dtype=torch.float32) for _ in range(2)]
    return partial(function, key_heads=key_heads, key_dim=key_dim, value_dim=value_dim), [x, weight, *decay]


def cases():
    functions = {OURS: ours, "Megatron, fused": megatron, "unfused, with fla": unfused}
    for size, shape in SHAPES.items():
        batch, length, key_heads, heads, key_dim, value_dim = shape
        read, written = 2 * key_heads * key_dim + heads * value_dim, heads * (2 * key_dim + value_dim)
        channels = (read + written, 2 * read + written + 2 * heads * value_dim)
        yield Case(
            "pre-gated-delta-rule",
            size,
            f"{batch} x {length} tokens, key heads {key_heads} x {key_dim}, value {heads} x {value_dim}",
            {name: partial(build, function, *shape) for name, function in functions.items()},
            bytes=tuple(2 * batch * length * count for count in channels),
        )
