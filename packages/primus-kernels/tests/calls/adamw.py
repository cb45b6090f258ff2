import torch

from primus_kernels import accumulate_weight_grad, adamw_step


def build(device, tokens, real):
    """A weight gradient, then the update that uses it. The step number and the rate follow `tokens`."""

    def function(grad_output, x, scale, *state):
        param, grad, exp_avg, exp_avg_sq = (part.clone() for part in state)
        low = torch.empty_like(param, dtype=x.dtype)
        accumulate_weight_grad(grad, grad_output, x)
        options = {"step": tokens, "lr": 1 / tokens, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
        adamw_step(
            param, grad, exp_avg, exp_avg_sq, **options, grad_scale=scale, model_param=low, impl="triton"
        )
        narrow = [part.bfloat16() for part in state[1:]]
        adamw_step(param, *narrow, **options, impl="triton")
        return param, exp_avg, exp_avg_sq, low, *narrow[1:]

    grad_output, x = (torch.randn(tokens, 40, device=device, dtype=torch.bfloat16) for _ in range(2))
    state = [torch.rand(40, 40, device=device) for _ in range(4)]
    return function, [grad_output, x, torch.rand((), device=device), *state]


CALLS = {"adamw_step": build}
