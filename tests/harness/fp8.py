"""A model whose linear layers round to FP8, from the definition of E4M3, in fp64."""

import torch


def _two_to_the(powers):
    """From its bits. A `pow` that is off in the last place would decide every tie."""
    return ((powers.long() + 1023) << 52).view(torch.float64)


def rounded_to_e4m3(x, dim=None):
    """Over the least power of two that brings the largest magnitude, along `dim` or of all, below 256."""
    x = x.double()
    scale = _two_to_the(torch.frexp(x.abs().amax(dim or (), keepdim=True)).exponent - 8)
    # Three bits follow the leading one, down to 2^-6.
    spacing = scale * _two_to_the(torch.frexp(x / scale).exponent.clamp(min=-5) - 4)
    return (x / spacing).round() * spacing


def with_fp8_linears(model, fused=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))):
    """A transformers model. The matrices of a `fused` group share a scale."""
    for block in model.model.layers.modules():
        linears = {name: each for name, each in block.named_children() if isinstance(each, torch.nn.Linear)}
        groups = {next((group for group in fused if name in group), (name,)) for name in linears}
        for group in groups:
            weights = [linears[name].weight.data for name in group]
            parts = rounded_to_e4m3(torch.cat(weights)).split([len(each) for each in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.copy_(part)
        for each in linears.values():
            each.register_forward_pre_hook(lambda _, x: rounded_to_e4m3(x[0], -1).to(x[0].dtype))
    return model
