from functools import partial

import torch

from primus_kernels import swiglu


def build(device, tokens, real):
    width, dtype = (2 * 14336, torch.bfloat16) if real else (24, torch.float32)
    return partial(swiglu, impl="triton"), [
        torch.randn(tokens, width, device=device, dtype=dtype).requires_grad_()
    ]


CALLS = {"swiglu": build}
