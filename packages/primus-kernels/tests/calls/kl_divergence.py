from functools import partial

import torch

from primus_kernels import linear_kl_divergence_into


def into(options, device, tokens, real):
    vocab, dtype = (128256, torch.bfloat16) if real else (50, torch.float32)
    shapes = (tokens, 16), (vocab, 16), (tokens, 32), (vocab, 32)

    def function(*inputs):
        total = torch.ones_like(inputs[1], dtype=torch.float32)
        return *linear_kl_divergence_into(*inputs, total, **options, impl="triton"), total

    operands = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    return function, [*operands, torch.randint(vocab, (tokens,), device=device)]


CALLS = {"linear_kl_divergence_into": partial(into, {"temperature": 2.0, "label_weight": 0.25})}
