import torch

from primus_kernels import accumulate_embedding_grad


def build(device, tokens, real):
    def function(grad_output, ids):
        total = torch.ones(50, grad_output.shape[1], device=device)
        accumulate_embedding_grad(total, grad_output, ids, impl="triton")
        return total

    grad_output = torch.randn(tokens, 2048 if real else 8, device=device, dtype=torch.bfloat16)
    return function, [grad_output, torch.randint(50, (tokens,), device=device)]


CALLS = {"accumulate_embedding_grad": build}
