"""The peak memory of each pipeline rank."""

from dataclasses import replace
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from primus_core.model.mixers import MLA, Attention
from primus_core.model.specs import Layer
from primus_core.projection.activations import (
    block_activations,
    layer_activations,
    repeated_keys,
    stage_activations,
)
from primus_core.projection.expert_batches import held_bytes
from primus_core.projection.job import ProjectedJob
from primus_core.projection.layers import (
    Share,
    Stage,
    cut_stages,
    layer_matmuls,
    layer_parameters,
    linear_parameters,
    rank_parameters,
    whole_parameters,
)

_FP32 = 4
_NF4_BLOCK = 64
_LOGITS_BUDGET = 600 * 2**20  # the fused loss takes the largest power of two of rows that fits
_TRAINED_ROWS = 4096  # or on Hopper up to this many, within the size of the output layer's gradient
_SCORES_BUDGET = 576 * 2**20


class Memory(NamedTuple):
    """Bytes on one GPU."""

    weights: int
    gradients: int
    optimizer: int
    """Adam's two moments, and the fp32 master weights where the model computes with a copy."""
    activations: int
    workspace: int

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return sum(self)


def project_memory(job: ProjectedJob) -> list[Memory]:
    return [rank_memory(job, rank) for rank in range(len(job.ranks))]


def peak(job: ProjectedJob) -> int:
    return max(memory.total for memory in project_memory(job))


def fits(job: ProjectedJob) -> bool:
    room = job.hardware.usable_bytes
    return all(rank_memory(job, rank).total <= room for rank in range(len(job.ranks)))


def rank_memory(job: ProjectedJob, rank: int) -> Memory:
    share, stages = job.share, job.ranks[rank]
    kept = [stage_activations(share, stage) - _offloaded(job, stage) for stage in stages]
    weights, gradients, optimizer = _state(job, stages)
    encoding = 0
    if (tower := job.tower) and stages[0].first:
        weights += tower.parameters * share.element * (not tower.trains)
        # A frozen one has finished before the layers keep anything of that micro-batch.
        encoding = tower.workspace(share) - kept[0]
        kept[0] += tower.activations(share)
    teacher, teaching = _teacher(job.teacher) if job.teacher and any(each.last for each in stages) else (0, 0)
    return Memory(
        weights + teacher,
        gradients,
        optimizer,
        max(sum(map(mul, kept, counts)) for counts in job.schedule.held(rank)),
        max(teaching, encoding, *(_workspace(share, stage) for stage in stages))
        + _fp8_weight_cache(job, stages)
        + _deferred_operands(job, rank)
        + held_bytes(share, stages),
    )


def _offloaded(job: ProjectedJob, stage: Stage) -> int:
    """The layers' inputs, but for the one at work and the one that is being fetched."""
    layers = sum(count for _, count in stage.layers)
    return max(layers - 2, 0) * job.share.stream * job.experiment.train.offload


@lru_cache(maxsize=4096)
def _teacher(share: Share) -> tuple[int, int]:
    """Its weights, with whole tables on each tensor rank, and the most that it needs for a moment."""
    model = share.model
    (stage,) = cut_stages(model, (model.num_layers,))
    layers = sum(count * sum(layer_parameters(share, layer)) for layer, count in stage.layers)
    tables = (1 if model.tie_embeddings else 2) * model.vocab_size * share.hidden
    forward = max(max(block_activations(share, layer)) for layer, _ in stage.layers)
    rounded = sum(
        count * each.inputs * each.outputs
        for layer, count in stage.layers
        for each in layer_matmuls(share, layer)
        if each.fp8
    )
    return (layers + tables - rounded) * share.element + rounded, max(
        forward, 2 * _logits(share) + 2 * share.stream
    )


def _deferred_operands(job: ProjectedJob, rank: int) -> int:
    """Between its two backward passes, a micro-batch keeps about as much as if nothing were recomputed."""
    share = job.share
    if share.recompute == "none" or not (waiting := job.schedule.deferred(rank)):
        return 0
    whole = _without_recomputing(share)
    return waiting * max(
        stage_activations(whole, each) - stage_activations(share, each) for each in job.ranks[rank]
    )


@lru_cache(maxsize=4096)
def _without_recomputing(share: Share) -> Share:
    return replace(share, recompute="none")


def _fp8_weight_cache(job: ProjectedJob, stages: tuple[Stage, ...]) -> int:
    """The FP8 weights, in two layouts, that an engine keeps for a step's later micro-batches."""
    share, experiment = job.share, job.experiment
    short = share.recompute != "none" or experiment.parallel.shard == "weights" or share.lora
    if not share.fp8 or short or not job.engine.caches_fp8_weights or job.layout.micro_batches == 1:
        return 0
    layers = [each for stage in stages for each in stage.layers]
    return sum(
        2 * count * each.inputs * each.outputs * each.groups
        for n, count in layers
        for each in layer_matmuls(share, n)
        if each.fp8
    )


def _state(job: ProjectedJob, stages: tuple[Stage, ...]) -> tuple[int, int, int]:
    share, (gradient, moments) = job.share, job.state_bytes
    dense, experts = job.trained_parameters(stages)
    whole, part = dense + experts, dense // job.shard_sizes[0] + experts // job.shard_sizes[1]
    frozen = sum(rank_parameters(share, stages)) - whole_parameters(share, stages) - _quantized(share, stages)
    if job.splits_weights:
        # The head stays gathered, beside the layer at work and the next one.
        layer = max(sum(layer_parameters(share, n)) for n, _ in stages[0].layers)
        # MTP layers keep the embedding gathered too.
        tables = 2 if share.model.mtp_layers and not share.model.tie_embeddings else 1
        head = tables * share.vocabulary * share.model.hidden_size
        held, summed = head + 2 * layer, head + layer
        if share.lora:  # the adapters, gathered, and this rank's shards of the frozen weights
            stacks = 0 if share.lora.quantize else rank_parameters(share, stages).experts
            held += whole + (frozen - stacks) // job.shard_sizes[0] + stacks // job.shard_sizes[1]
            summed = whole
        return (
            held * share.element + _nf4_bytes(share, stages),
            part * _FP32 + summed * gradient,
            part * (_FP32 + moments),
        )
    # FSDP's reduced gradients and master weights have storage of their own.
    reduced = part if job.engine.fsdp and part < whole else 0
    gradient = _FP32 if job.engine.fsdp and not reduced else gradient  # they take the place of the whole ones
    masters = share.element < _FP32 or bool(reduced)
    return (
        (whole + frozen * bool(share.lora)) * share.element + _nf4_bytes(share, stages),
        whole * gradient + reduced * _FP32,
        part * (masters * _FP32 + moments),
    )


def _quantized(share: Share, stages: tuple[Stage, ...]) -> int:
    layers = [each for stage in stages for each in stage.layers] if share.lora and share.lora.quantize else []
    return sum(count * linear_parameters(share, layer) for layer, count in layers)


def _nf4_bytes(share: Share, stages: tuple[Stage, ...]) -> int:
    """Half a byte for each value, and a scale for each block. FSDP does not shard them."""
    return _quantized(share, stages) * (_NF4_BLOCK // 2 + share.element) // _NF4_BLOCK


def _logits(share: Share, trained: bool = False) -> int:
    grown = (
        min(share.hidden * _FP32 // share.element, _TRAINED_ROWS) if trained and share.hopper_kernels else 1
    )
    most = max(_LOGITS_BUDGET // (row := share.vocabulary * share.element), grown)
    return row * (share.tokens if share.tokens <= most else 1 << (most.bit_length() - 1))


@lru_cache(maxsize=16384)
def _workspace(share: Share, stage: Stage) -> int:
    """The most that is alive for a moment, on top of the kept activations."""
    table = share.vocabulary * share.model.hidden_size * share.element
    gathered = share.tokens * share.model.hidden_size * share.element
    layers = max((_backward_workspace(share, layer) + gathered for layer, _ in stage.layers), default=0)
    trains_table = not share.lora or bool({*share.lora.train} - {"norms"})
    moments = [0]
    if stage.last:
        moments.append(_logits(share, trains_table) + gathered)
    if share.lora and trains_table and (stage.first or stage.last):
        moments.append(table)  # its gradient, before that is added to the buffer
    if stage.last and not (share.model.tie_embeddings or share.lora):
        moments.append(table)  # a placeholder for its gradient
    # Nothing else can use the graphs' memory between replays.
    return layers + max(moments) if share.cuda_graphs else max(layers, *moments)


def _backward_workspace(share: Share, layer: Layer) -> int:
    """A block's gradients are about half of what it keeps, and one weight's gradient is alive beside them."""
    weight = max(each.inputs * each.outputs * each.groups for each in layer_matmuls(share, layer))
    again = layer_activations(share, layer) if share.recompute == "full" else 0
    again += 3 * repeated_keys(share, layer)  # as they arrive, in the row's order, and their gradients
    again += _stored_scores(share, layer)
    if share.lora and share.lora.quantize:
        # Dequantized: a recomputed layer's matrices, or else the experts' stacks, or gate and up as one.
        whole = linear_parameters(share, layer) * (share.recompute == "full")
        again += (whole or layer_parameters(share, layer).experts or 2 * weight) * share.element
    return (
        again + max(block_activations(share, layer)) // 2 + (0 if share.lora else 2 * weight * share.element)
    )


def _stored_scores(share: Share, layer: Layer) -> int:
    """For heads over 128, Hopper's attention stores the scores' gradient, of as many heads at a time as fit."""
    match mixer := layer.mixer:
        case Attention(softcap=None):
            width, span = mixer.head_dim, min(mixer.window or mixer.chunk or share.length, share.length)
        case MLA():
            width, span = max(mixer.nope_dim + mixer.rope_dim, mixer.value_dim), share.length
        case _:
            return 0
    head = (share.length - span // 2) * span * share.element
    if not (share.hopper_kernels and share.element == 2 and 128 < width <= 256):
        return 0
    return head * min(share.rows * mixer.heads // (share.tensor * share.context), _SCORES_BUDGET // head)
