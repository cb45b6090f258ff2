from functools import partial

import torch

from primus_kernels import gated_rms_norm


def build(gate_first, real_dim, device, tokens, real):
    """As the mixers call it: x comes batch first, and the gate is a slice of a sequence-first projection."""
    heads, dim, dtype = (32, real_dim, torch.bfloat16) if real else (2, 8, torch.float32)
    size = heads * dim if gate_first else dim
    shapes = [(2, tokens, heads, dim), (tokens, 2, 2 * heads + 1, dim), size]
    norm = partial(gated_rms_norm, gate_first=gate_first, group_size=size, impl="triton")
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    return lambda x, projected, weight: norm(x.transpose(0, 1), projected[:, :, :heads], weight), inputs


CALLS = {
    "gated_rms_norm_mamba2": partial(build, True, 64),
    "gated_rms_norm_delta": partial(build, False, 128),
}
