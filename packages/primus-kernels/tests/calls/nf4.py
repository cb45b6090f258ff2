from functools import partial

import torch

from primus_kernels import nf4_dequantize, nf4_quantize


def dequantize(device, tokens, real):
    weight = torch.randn(
        tokens, 4096 if real else 64, device=device, dtype=torch.bfloat16 if real else torch.float32
    )
    return partial(nf4_dequantize, impl="triton"), list(nf4_quantize(weight))


CALLS = {"nf4_dequantize": dequantize}
