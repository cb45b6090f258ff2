"""Where the engines differ in ways that change memory or time."""

import re
from dataclasses import dataclass
from typing import Any

from primus_core.config.experiment import Experiment

_FIRST, _LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_LAYOUT = "pipeline_model_parallel_layout"
_FEWER = tuple(f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last"))


@dataclass(frozen=True)
class Engine:
    fsdp: bool
    """Whether `parallel.shard: auto` splits the weights too."""
    splits_experts: bool
    """Whether tensor parallelism splits an expert's width. Otherwise its ranks route their own tokens."""
    split_keys: tuple[str, ...] = ()
    """The engine's own settings that deal the layers to the stages."""
    zero_bubble: bool = False
    """Whether it has the zero-bubble schedules."""
    tensor_overlap: float = 0.0
    """The share of tensor parallelism's collectives that hides behind the matmuls that wait for them."""
    queues_layers: bool = False
    """Whether Python queues each layer's kernels, so that the host can be the slower side."""


_ENGINES = {
    "megatron": Engine(
        fsdp=False, splits_experts=False, split_keys=(_FIRST, _LAST, *_ENDS, _LAYOUT), queues_layers=True
    ),
    "titan": Engine(fsdp=True, splits_experts=True, split_keys=_FEWER, zero_bubble=True, queues_layers=True),
}
_OTHER = Engine(fsdp=True, splits_experts=True)


def engine_of(experiment: Experiment) -> Engine:
    return _ENGINES.get(experiment.backend, _OTHER)


def layer_counts(experiment: Experiment) -> tuple[int, ...]:
    """The layers of each stage, virtual ones included, in the model's order."""
    own, parallel, layers = experiment.native, experiment.parallel, experiment.model.num_layers
    stages = parallel.pipeline * parallel.virtual_stages
    keys = [key for key in engine_of(experiment).split_keys if own.get(key)]
    if _LAYOUT in keys:
        counts = _written_layout(str(own[_LAYOUT]))
    elif _FIRST in keys or _LAST in keys:
        ends = {rank: own[key] for rank, key in ((0, _FIRST), (parallel.pipeline - 1, _LAST)) if key in keys}
        each = (layers - sum(ends.values())) // max(parallel.pipeline - len(ends), 1)
        counts = [ends.get(n % parallel.pipeline, each) // parallel.virtual_stages for n in range(stages)]
    else:
        # The embedding and the loss may each stand for some layers.
        first, last = (int(own.get(key) or 0) for key in (_ENDS if set(_ENDS) & set(keys) else _FEWER))
        each, more = divmod(layers + first + last, stages)
        counts = [each + (n < more) - first * (n == 0) - last * (n == stages - 1) for n in range(stages)]
    if len(counts) != stages or sum(counts) != layers or min(counts) < 0:
        problem = f"this does not deal {layers} layers to {stages} stage(s). It gives {counts}."
        raise experiment.error(problem, *(f"{experiment.backend}.{key}" for key in keys), "parallel.pipeline")
    return tuple(counts)


def _written_layout(text: str) -> list[int]:
    """Megatron's notation, in which `Et*3|(tt|)*2,L` has stages of 3, 2, 2 and 0 layers."""
    text = re.sub(r"(?:\(([^()]*)\)|(.))\*(\d+)", lambda m: (m[1] or m[2] or "") * int(m[3]), text)
    return [stage.count("t") for stage in text.split("|")]


def ways_to_split(experiment: Experiment, ranks: int, pieces: int) -> list[dict[str, Any]]:
    """The engine's settings for an even split, and for those that lighten the two ends."""
    layers, stages, keys = experiment.model.num_layers, ranks * pieces, engine_of(experiment).split_keys
    ways: list[dict[str, Any]] = [{}]
    if ranks == 1:
        return ways
    if _FEWER[0] in keys and layers + 2 >= 2 * stages:
        ways.append(dict.fromkeys(_FEWER, 1))
    if _FIRST not in keys:
        return ways
    ways = ways if layers % stages == 0 else []
    if (layers + 2) % stages == 0 and layers + 2 >= 2 * stages:
        ways.append(dict.fromkeys(_ENDS, True))
    elif not ways and pieces == 1 and (left := layers - -(-layers // ranks) * (ranks - 2)) >= 2:
        ways.append({_FIRST: left - left // 2, _LAST: left // 2})
    return ways
