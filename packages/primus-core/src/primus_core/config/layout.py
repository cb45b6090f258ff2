"""How an experiment's batch and model divide over a number of ranks."""

import math
from dataclasses import dataclass

from primus_core.config.experiment import Experiment

# The default micro-batch is large enough to fill a GPU and no larger.
_MICRO_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class Layout:
    world_size: int
    data_parallel: int
    micro_batch_size: int
    micro_batches: int


def smallest_world(experiment: Experiment) -> int:
    parallel = experiment.parallel
    return parallel.tensor * parallel.pipeline * math.lcm(parallel.context, parallel.expert)


def lay_out(experiment: Experiment, world_size: int) -> Layout:
    """Raises ConfigError, with the nearest value that works, for a layout that no engine can run."""
    parallel, train = experiment.parallel, experiment.train
    check_model_splits(experiment)
    smallest = smallest_world(experiment)
    if world_size % smallest:
        sizes = {name: getattr(parallel, name) for name in ("tensor", "pipeline", "context", "expert")}
        used = {name: size for name, size in sizes.items() if size > 1}
        raise experiment.error(
            f"{' x '.join(f'{name} {size}' for name, size in used.items())} needs a multiple of {smallest} "
            f"ranks, and this run has {world_size}. The nearest that works is "
            f"{max(round(world_size / smallest), 1) * smallest}.",
            "launch.processes",
            *(f"parallel.{name}" for name in used),
        )
    _check_only_rank(experiment, world_size)
    replicas = world_size // (parallel.tensor * parallel.pipeline * parallel.context)
    if parallel.shard_ranks:
        require_divisor(
            experiment, "parallel.shard_ranks", parallel.shard_ranks, replicas, "the data-parallel ranks"
        )
    unit = replicas * (train.micro_batch_size or 1)
    if train.global_batch_size % unit:
        raise experiment.error(
            f"a global batch of {train.global_batch_size} does not divide into micro-batches of "
            f"{train.micro_batch_size or 1} on {replicas} data-parallel rank(s). The nearest global batch "
            f"that works is {max(round(train.global_batch_size / unit), 1) * unit}.",
            *("train.global_batch_size", "train.micro_batch_size", "launch.processes"),
        )
    share = train.global_batch_size // replicas
    # A pipeline needs at least a micro-batch for each stage to keep busy.
    most = max(min(_MICRO_BATCH_TOKENS // experiment.data.seq_length, share // parallel.pipeline), 1)
    micro = train.micro_batch_size or max(size for size in range(1, most + 1) if share % size == 0)
    return Layout(world_size, replicas, micro, share // micro)


def require_divisor(experiment: Experiment, key: str, size: int, total: int, what: str) -> None:
    """Refuse `key` unless its `size` divides `total`."""
    if total % size:
        divisors = [each for each in range(1, min(total, 2 * size) + 1) if total % each == 0]
        nearest = min(divisors, key=lambda each: abs(each - size))
        raise experiment.error(
            f"{size} does not divide {what} ({total}). The nearest that does is {nearest}.", key
        )


def _check_only_rank(experiment: Experiment, world_size: int) -> None:
    rank, key = experiment.launch.only_rank, "launch.only_rank"
    if rank is None:
        return
    if rank >= world_size:
        raise experiment.error(f"this layout has ranks 0 to {world_size - 1}", key)
    if experiment.checkpoint.enabled or experiment.checkpoint.from_ or experiment.eval.steps:
        problem = (
            "one rank alone has nothing to load, save or evaluate. Set checkpoint.enabled=false eval.steps=0."
        )
        raise experiment.error(problem, key)
    if experiment.launch.mode != "local":
        raise experiment.error("one rank alone runs on this machine. Set launch.mode=local.", key)


def check_model_splits(experiment: Experiment) -> None:
    model, parallel = experiment.model, experiment.parallel
    heads = 0 if set(model.mixers) <= {"delta_net", "mamba"} else model.num_kv_heads
    require_divisor(experiment, "parallel.tensor", parallel.tensor, heads, "the key-value heads")
    require_divisor(
        experiment, "parallel.tensor", parallel.tensor, model.ffn_hidden_size, "the feed-forward width"
    )
    if model.moe:
        require_divisor(experiment, "parallel.expert", parallel.expert, model.moe.experts, "the experts")
    elif parallel.expert > 1:
        raise experiment.error("this model has no experts to share out", "parallel.expert")
    if parallel.schedule != "1f1b" and parallel.pipeline == 1:
        raise experiment.error("a pipeline schedule needs parallel.pipeline above 1", "parallel.schedule")
    if parallel.shard_ranks and parallel.shard == "none":
        raise experiment.error("with parallel.shard none, there is nothing to split", "parallel.shard_ranks")
    if parallel.virtual_stages > 1 and parallel.pipeline == 1:
        raise experiment.error("virtual stages need parallel.pipeline above 1", "parallel.virtual_stages")
