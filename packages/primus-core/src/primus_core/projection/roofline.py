"""Seconds for one micro-batch through a stage, from its arithmetic, its memory traffic and its collectives."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from primus_core.projection.activations import layer_activations
from primus_core.projection.collectives import Group
from primus_core.projection.hardware import Hardware
from primus_core.projection.layers import Matmul, Share, Stage, layer_matmuls, layer_parameters
from primus_core.projection.simulator import Times
from primus_core.run.throughput import mixing_products

_FP32 = 4
_KERNEL_SECONDS = 5e-6  # between two kernels, while the last tiles of one finish and the next starts
_SMALL_KERNELS = 8  # in a layer's forward, besides its matmuls


def memory_seconds(hardware: Hardware, moved: float) -> float:
    return moved / (hardware.memory_gb_s * 1e9 * hardware.memory_efficiency)


@lru_cache(maxsize=16384)
def stage_times(hardware: Hardware, share: Share, stage: Stage, tensor_overlap: float) -> Times:
    parts = [(_layer(hardware, share, layer, tensor_overlap), count) for layer, count in stage.layers]
    exposed = _tensor_collective(hardware, share) * (1 - tensor_overlap)
    if stage.first:
        lookup = memory_seconds(hardware, 2 * share.stream)
        table = memory_seconds(hardware, share.vocabulary * share.model.hidden_size * (2 * share.element + 8))
        parts.append((Times(lookup + exposed, exposed, lookup + table), 1))
    if stage.last:
        # The fused loss works out both gradients in the forward pass.
        products = sum(
            _matmul(hardware, share, Matmul(share.tokens, share.model.hidden_size, share.vocabulary))
        )
        softmax = memory_seconds(hardware, 2 * share.tokens * share.vocabulary * share.element)
        parts.append((Times(products + softmax + exposed, exposed, 0.0), 1))
    return _sum(parts)


@lru_cache(maxsize=8192)
def _layer(hardware: Hardware, share: Share, layer: int, tensor_overlap: float) -> Times:
    forward, backward, weight = _sum(
        (_matmul(hardware, share, each), 1) for each in layer_matmuls(share, layer)
    )
    products = mixing_products(share.model, layer, share.length) * share.tokens / share.tensor
    mixing = 2 * products / (hardware.bf16_tflops * 1e12 * hardware.attention_efficiency)
    # The small kernels read or write each kept tensor about once, and its gradient too on the way back.
    kept = layer_activations(replace(share, recompute="none"), layer)
    small = memory_seconds(hardware, kept) + _SMALL_KERNELS * _KERNEL_SECONDS
    sent = _collectives(hardware, share, layer, tensor_overlap)
    forward += mixing + small + sent
    backward += 2 * mixing + 2 * small + sent
    # The experts' gradients are added to the fp32 ones in a pass of their own.
    weight += memory_seconds(hardware, layer_parameters(share, layer).experts * (share.element + 2 * _FP32))
    if share.recompute == "full":
        backward += forward
    elif share.recompute == "selective":
        backward += memory_seconds(hardware, 3 * (kept - layer_activations(share, layer)))
    return Times(forward, backward, weight)


def _matmul(hardware: Hardware, share: Share, matmul: Matmul) -> Times:
    rows, inputs, outputs, groups = matmul
    arithmetic = (
        2 * groups * rows * inputs * outputs / (hardware.bf16_tflops * 1e12 * hardware.matmul_efficiency)
    )

    def seconds(per_weight: int) -> float:
        moved = groups * (rows * (inputs + outputs) * share.element + inputs * outputs * per_weight)
        return max(arithmetic, memory_seconds(hardware, moved)) + _KERNEL_SECONDS

    return Times(
        seconds(share.element), seconds(share.element), seconds(2 * _FP32 if groups == 1 else share.element)
    )


def _tensor_collective(hardware: Hardware, share: Share) -> float:
    return Group(hardware, share.tensor, 1).gather(share.tokens * share.model.hidden_size * share.element)


def _collectives(hardware: Hardware, share: Share, layer: int, tensor_overlap: float) -> float:
    """What a layer waits for in each direction."""
    model = share.model
    blocks, seconds = 1 + bool(model.ffn_hidden_size), 0.0
    if (moe := model.moe) and model.has_experts(layer):
        blocks = 1 + bool(moe.shared_ffn_hidden_size or share.splits_experts)
        rows = share.routed_rows * model.hidden_size * share.element
        seconds += 2 * Group(hardware, share.expert, share.expert_split).all_to_all(rows)
    if model.mixer(layer) not in ("delta_net", "mamba"):
        latent = model.latent_attention
        width = model.head_dim + (latent.rope_dim + latent.value_dim if latent else model.head_dim)
        keys = share.rows * share.length * model.num_kv_heads * width * share.element / share.tensor
        seconds += Group(hardware, share.context, share.tensor).gather(keys)
    return seconds + 2 * blocks * _tensor_collective(hardware, share) * (1 - tensor_overlap)


def _sum(parts: Iterable[tuple[Times, int]]) -> Times:
    forward = backward = weight = 0.0
    for times, count in parts:
        forward += times.forward * count
        backward += times.backward * count
        weight += times.weight * count
    return Times(forward, backward, weight)
