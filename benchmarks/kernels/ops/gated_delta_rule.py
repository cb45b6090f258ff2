from functools import partial

import torch
import torch.nn.functional as F
from timing import OURS, Case, randn

from primus_kernels import gated_delta_rule

# batch, length, heads, key size, value size
SHAPES = {
    "target": (2, 8192, 32, 128, 128),
    "small": (1, 1024, 32, 128, 128),
    "awkward": (3, 5003, 30, 96, 192),
}


def ours(q, k, v, g, beta):
    return gated_delta_rule(q, k, v, g=g, beta=beta)


def fla_forward(q, k, v, g, beta):
    """fla refuses its backward on Hopper with Triton 3.4 to 3.7.0."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    with torch.no_grad():
        return chunk_gated_delta_rule(q, k, v, g, beta)


def build(function, batch, length, heads, key_dim, value_dim):
    q, k = (F.normalize(randn(batch, length, heads, key_dim), dim=-1) for _ in range(2))
    g, beta = torch.rand(2, batch, length, heads, device="cuda")
    inputs = (q, k, randn(batch, length, heads, value_dim), -0.1 * g, beta)
    return function, [x.detach().requires_grad_() for x in inputs]


def cases():
    functions = {OURS: ours, "fla, forward only": fla_forward}
    for size, shape in SHAPES.items():
        batch, length, heads, key_dim, value_dim = shape
        vectors = 2 * batch * length * heads
        yield Case(
            "gated delta rule",
            size,
            f"{batch} x {length} tokens, {heads} heads, keys {key_dim}, values {value_dim}",
            {name: partial(build, function, *shape) for name, function in functions.items()},
            bytes=(vectors * 2 * (key_dim + value_dim), vectors * (4 * key_dim + 3 * value_dim)),
        )
