"""Describes strided tensors to the kernels."""

import math

import torch


def unit_stride(tensor: torch.Tensor) -> torch.Tensor:
    """Copy only a tensor whose last dimension is not dense: the kernels follow every other stride."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def empty_gradient(x: torch.Tensor) -> torch.Tensor:
    """Keep a sequence-first input's order, so that the op before it needs no transposing copy."""
    shape = x.shape
    if x.stride(0) < x.stride(1):
        return x.new_empty(shape[1], shape[0], *shape[2:]).transpose(0, 1)
    return x.new_empty(shape)


def aligned_strides(*tensors: torch.Tensor) -> tuple[list[int], int]:
    """Return all but the last stride of each tensor, in units of their common factor, and that factor.

    Left to itself, Triton widens loads only for strides divisible by 16, and compiles again when a new length
    changes that. A constant factor gives wide loads for Mamba2's 3,352 channels too, and one binary.
    """
    strides, factor = [], 8
    for tensor in tensors:
        shape, steps = tensor.shape, tensor.stride()
        for axis in range(len(shape) - 1):
            strides.append(steps[axis] if shape[axis] > 1 else 0)
        factor = math.gcd(factor, shape[-1])
    factor = math.gcd(factor, *strides)
    return [stride // factor for stride in strides], factor
