"""A whole mixed-precision update: scale the gradient, step the fp32 weights, and round them to bf16."""

from functools import partial

import torch
from timing import OURS, Case

from primus_kernels import adamw_step

SIZES = {"target": 2**28, "small": 2**20, "awkward": 100_000_003}
OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}


def tensors(size):
    param, grad = (torch.randn(size, device="cuda") for _ in range(2))
    return param, grad, param.bfloat16(), torch.ones((), device="cuda")


def ours(size):
    param, grad, low, scale = tensors(size)
    step = partial(adamw_step, step=1, grad_scale=scale, model_param=low, **OPTIONS)
    return step, [param, grad, torch.zeros_like(param), torch.zeros_like(param)]


def fused(size):
    param, grad, low, scale = tensors(size)
    param.grad = grad
    optimizer = torch.optim.AdamW([param], fused=True, **OPTIONS)
    optimizer.grad_scale = scale

    def step():
        optimizer.step()
        low.copy_(param)

    return step, []


def cases():
    for name, size in SIZES.items():
        contenders = {OURS: partial(ours, size), "PyTorch fused": partial(fused, size)}
        yield Case("AdamW step", name, f"{size} parameters", contenders, bytes=(30 * size, 0))
