"""NF4 from its definition in the QLoRA paper, in fp64."""

import torch


def rounded_to_nf4(weight):
    # Evenly spaced quantiles of a normal distribution: 8 above zero and 7 below.
    top = 1 - (1 / 30 + 1 / 32) / 2
    above, below = (torch.special.ndtri(torch.linspace(top, 0.5, n, dtype=torch.float64)) for n in (9, 8))
    levels = (torch.cat([above, -below[:-1]]) / above[0]).to(weight.device)
    blocks = torch.nn.functional.pad(weight.double().flatten(), (0, -weight.numel() % 64)).view(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = ((blocks / scales)[..., None] - levels).abs().argmin(-1)
    return (levels[nearest] * scales).flatten()[: weight.numel()].view(weight.shape)
