"""Where engines differ in ways that change memory or time. `primus project` reads this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from primus_core.config.experiment import Experiment


def even_partition(experiment: Experiment, first: int = 0, last: int = 0) -> list[int]:
    """The layers of each pipeline stage, where the embedding counts as `first` layers and the loss as `last`."""
    stages = experiment.parallel.pipeline * experiment.parallel.virtual_stages
    each, more = divmod(experiment.model.num_layers + first + last, stages)
    return [each + (n < more) - first * (n == 0) - last * (n == stages - 1) for n in range(stages)]


@dataclass(frozen=True)
class EngineTraits:
    fsdp: bool = True
    """Whether `parallel.shard: auto` shards the weights too."""
    splits_experts: bool = True
    """Whether tensor parallelism splits an expert's width. Otherwise each of its ranks routes its own tokens."""
    sequence_parallel_key: str = ""
    """The engine's setting that turns sequence parallelism off."""
    zero_bubble: bool = False
    """Whether it has the zero-bubble schedules."""
    tensor_overlap: float = 0.0
    """The share of tensor parallelism's collectives that overlaps the matmuls that wait for them."""
    eager: bool = False
    """Whether Python launches each layer's kernels, so that the host can be the bottleneck."""
    caches_fp8_weights: bool = False
    """Whether it keeps FP8 weights for a step's later micro-batches."""
    activations_checked: bool = False
    """Whether the projected activations have been compared with this engine's."""
    partition_keys: tuple[str, ...] = ()
    """The engine's settings that partition the layers among the pipeline's stages."""
    partition: Callable[[Experiment], list[int]] = even_partition
    """The layers of each stage, virtual ones included, in the model's order."""
    partitions_to_try: Callable[[int, int, int], list[dict[str, Any]]] = lambda layers, ranks, virtual: [{}]
    """Values of `partition_keys` for a search, given the layers, the pipeline ranks and the virtual stages."""
    tuned_layers: bool = False
    """Whether it runs the layers of primus-kernels. Otherwise its context ranks are taken to gather the keys."""
    replays_graphs: Callable[[Experiment, int], bool] = lambda experiment, rows: False
    """Whether CUDA graphs spare Python the launches, for a micro-batch of so many rows. Experts also need
    Hopper's kernels and a single rank."""
    batches_expert_grads: Callable[[Experiment], bool] = lambda experiment: False
    """Whether one GEMM sums the experts' weight gradients over several micro-batches."""
    other_keys: tuple[str, ...] = ()
    """Further settings of the engine's that these functions take account of."""
