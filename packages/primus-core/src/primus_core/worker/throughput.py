"""Tokens/s, TFLOP/s and MFU: the one place where they are worked out."""

import math
from dataclasses import dataclass

from primus_core.hardware import hardware_for_card
from primus_core.model.description import Model
from primus_core.model.tensors import Shapes, expert_shapes, layer_shapes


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
    products = model.vocab_size * model.hidden_size
    for layer in range(model.num_layers):
        products += _matrices(layer_shapes(model, layer)) + mixing_products(model, layer, seq_length)
        if model.moe and model.has_experts(layer):
            products += model.moe.top_k * _matrices(expert_shapes(model, model.moe))
    return 6.0 * products


def _matrices(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values() if len(shape) > 1)


def mixing_products(model: Model, layer: int, length: int) -> int:
    """Multiply-adds for each token that involve no weights. A recurrence counts as if run token by token."""
    mixer, window = model.mixer(layer), min(model.window or length, length)
    if (net := model.delta_net) and mixer == "delta_net":
        return 3 * net.value_heads * net.key_dim * net.value_dim
    if model.mamba and mixer == "mamba":
        return 2 * model.mamba.expand * model.hidden_size * model.mamba.state_dim
    keys = {"sliding": window - window**2 / (2 * length), "chunked": window / 2}.get(mixer, length / 2)
    latent = model.latent_attention
    return round(
        keys
        * model.num_heads
        * (model.head_dim + (latent.rope_dim + latent.value_dim if latent else model.head_dim))
    )


def throughput(flops: float, tokens: int, seconds: float, ranks: int, card: str) -> Throughput:
    """`flops` is for one token."""
    rate = tokens / seconds
    tflops = rate * flops / ranks / 1e12
    known = hardware_for_card(card)
    return Throughput(rate, tflops, tflops / known.bf16_tflops if known else None)
