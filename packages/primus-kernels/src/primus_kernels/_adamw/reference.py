from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 2**32 - 1


def adamw_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad_scale: Tensor | None,
    model_param: Tensor | None,
    coefficients: Sequence[float],
    step: int,
) -> None:
    decay, rate1, beta2, rate2, step_size, correction, eps = coefficients
    grad, m, v = grad.float(), exp_avg.float(), exp_avg_sq.float()
    if grad_scale is not None:
        grad = grad * grad_scale
    m.lerp_(grad, rate1)
    v.mul_(beta2).addcmul_(grad, grad, value=rate2)
    param.mul_(decay).addcdiv_(m, v.sqrt().div_(correction).add_(eps), value=-step_size)
    if exp_avg.dtype == torch.bfloat16:
        noise = _noise(param, step)
        exp_avg.copy_(_rounded(m, noise & 0xFFFF))
        exp_avg_sq.copy_(_rounded(v, noise >> 16))
    if model_param is not None:
        model_param.copy_(param)


def _noise(like: Tensor, step: int) -> Tensor:
    bits = (torch.arange(like.numel(), device=like.device).view(like.shape) + step * 0x9E3779B9) & _WORD
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & _WORD
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & _WORD
    return bits ^ (bits >> 16)


def _rounded(x: Tensor, noise: Tensor) -> Tensor:
    bits = (x.view(torch.int32) + noise.int()) >> 16 << 16
    return torch.where(x.isnan(), x, bits.view(torch.float32))
