from collections.abc import Sequence

from torch import Tensor


def adamw_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad_scale: Tensor | None,
    model_param: Tensor | None,
    coefficients: Sequence[float],
) -> None:
    decay, rate1, beta2, rate2, step_size, correction, eps = coefficients
    if grad_scale is not None:
        grad = grad * grad_scale
    exp_avg.lerp_(grad, rate1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=rate2)
    param.mul_(decay).addcdiv_(exp_avg, exp_avg_sq.sqrt().div_(correction).add_(eps), value=-step_size)
    if model_param is not None:
        model_param.copy_(param)
