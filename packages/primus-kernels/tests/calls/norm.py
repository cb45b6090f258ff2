from functools import partial

import torch

from primus_kernels import add_rms_norm, rms_norm


def build(op, count, real_width, device, tokens, real):
    width, dtype = (real_width, torch.bfloat16) if real else (24, torch.float32)
    shapes = [(tokens, width)] * count + [(width,)]
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    return partial(op, impl="triton"), inputs


CALLS = {
    "rms_norm": partial(build, rms_norm, 1, 128),
    "add_rms_norm": partial(build, add_rms_norm, 2, 8192),
}
