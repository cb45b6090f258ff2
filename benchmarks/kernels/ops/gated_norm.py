from functools import partial

import torch
from timing import OURS, Case, randn
from torch.nn.functional import rms_norm, silu

from primus_kernels import gated_rms_norm

# batch, length, groups, group size. The gate comes first in Mamba2, and last in a gated delta net.
SHAPES = {
    "gate + RMSNorm": {
        "target": (4, 4096, 1, 2048),
        "small": (1, 1024, 1, 2048),
        "awkward": (3, 5003, 1, 5120),
    },
    "RMSNorm by head + gate": {
        "target": (2, 8192, 32, 128),
        "small": (1, 1024, 32, 128),
        "awkward": (3, 5003, 30, 192),
    },
}


def eager(x, gate, weight, gate_first):
    if gate_first:
        return rms_norm(silu(gate) * x, weight.shape, weight, 1e-6).flatten(2)
    return (silu(gate) * rms_norm(x, weight.shape, weight, 1e-6)).flatten(2)


def fla(x, gate, weight, gate_first):
    from fla.modules.norm.layernorm_gated import rmsnorm_fn

    return rmsnorm_fn(x, weight, None, z=gate, eps=1e-6, norm_before_gate=not gate_first).flatten(2)


def build(function, gate_first, batch, length, groups, size):
    """As in Megatron, x comes batch first from the scan, and the gate and the result are sequence first."""
    inputs = [randn(batch, length, groups, size), randn(length, batch, groups, size), randn(size)]
    return lambda x, *rest: function(x.transpose(0, 1), *rest, gate_first=gate_first).contiguous(), inputs


def cases():
    functions = {OURS: gated_rms_norm, "fla": fla, "compiled": torch.compile(eager), "eager": eager}
    for (op, shapes), gate_first in zip(SHAPES.items(), (True, False), strict=True):
        for size, shape in shapes.items():
            batch, length, groups, width = shape
            tensor = 2 * batch * length * groups * width
            yield Case(
                op,
                size,
                f"{batch} x {length} tokens, {groups} x {width}",
                {name: partial(build, function, gate_first, *shape) for name, function in functions.items()},
                bytes=(3 * tensor, 5 * tensor),
            )
