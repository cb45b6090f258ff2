"""Tokens/s, TFLOP/s and MFU: the one place where they are worked out."""

from dataclasses import dataclass

from primus_core.hardware import hardware_for_card


@dataclass(frozen=True)
class Throughput:
    tokens_per_second: float
    """Over all ranks."""
    tflops: float
    """For each rank."""
    mfu: float | None
    """`tflops` over the card's dense bf16 peak, where that is known."""


def throughput(flops: float, tokens: int, seconds: float, ranks: int, card: str) -> Throughput:
    """`flops` is for one token."""
    rate = tokens / seconds
    tflops = rate * flops / ranks / 1e12
    known = hardware_for_card(card)
    return Throughput(rate, tflops, tflops / known.bf16_tflops if known else None)
