from functools import partial

import torch

from primus_kernels import gated_conv1d, geglu, kimi_delta_attention, squared_relu


def draw(device, real, *shapes):
    dtype = torch.bfloat16 if real else None
    return [torch.randn(shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]


def packed(function, device, tokens):
    offsets = torch.tensor([0, tokens // 3, tokens], device=device, dtype=torch.int32)
    return partial(function, cu_seqlens=offsets, impl="triton")


def activation(function, device, tokens, real):
    return partial(function, impl="triton"), draw(device, real, (tokens, 13824 if real else 24))


def conv(device, tokens, real):
    channels = 2048 if real else 8
    return packed(gated_conv1d, device, tokens), draw(device, real, (tokens, 1, 3 * channels), (channels, 3))


def kda(device, tokens, real):
    heads, dim = (32, 128) if real else (1, 8)
    shapes = *[(1, tokens, heads, dim)] * 4, (1, tokens, heads), heads, (heads, dim)
    return packed(kimi_delta_attention, device, tokens), draw(device, real, *shapes)


CALLS = {
    "geglu": partial(activation, geglu),
    "squared_relu": partial(activation, squared_relu),
    "gated_conv1d": conv,
    "kimi_delta_attention": kda,
}
