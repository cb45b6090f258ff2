"""Tokens/s, TFLOP/s and MFU: the one place where they are worked out."""

import math
from dataclasses import dataclass

from primus_core.model.description import Model
from primus_core.model.tensors import EMBEDDING, tensor_shapes

# Dense bf16 TFLOP/s from the vendors' datasheets. The first name found in the card's own name counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "MI300X": 1307,
    "MI325X": 1307,
    "MI355X": 2517,
}


@dataclass(frozen=True)
class Throughput:
    tokens_per_second: float
    """Over all ranks."""
    tflops: float
    """For each rank."""
    mfu: float | None
    """`tflops` over the card's dense bf16 peak, where that is known."""


def flops_per_token(model: Model, seq_length: int) -> float:
    """Forward and backward, with no recomputation. Causal attention counts as half."""
    shapes = tensor_shapes(model)
    layers = sum(math.prod(shape) for name, shape in shapes.items() if ".layers." in name and len(shape) > 1)
    attention = model.num_layers * model.num_heads * model.head_dim * seq_length
    return 6.0 * (layers + math.prod(shapes[EMBEDDING]) + attention)


def throughput(flops: float, tokens: int, seconds: float, ranks: int, card: str) -> Throughput:
    """`flops` is for one token."""
    rate = tokens / seconds
    tflops = rate * flops / ranks / 1e12
    peak = next((peak for name, peak in _PEAKS.items() if name in card), None)
    return Throughput(rate, tflops, tflops / peak if peak else None)
