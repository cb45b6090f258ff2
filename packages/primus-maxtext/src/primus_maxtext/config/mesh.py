"""The layout as MaxText's device mesh and batch sizes."""

import math
from typing import Any

from primus_core.backend import Request, require_divisor


def mesh(request: Request) -> dict[str, Any]:
    experiment, parallel = request.experiment, request.experiment.parallel
    replicas = request.layout.data_parallel
    require_divisor(experiment, "parallel.expert", parallel.expert, replicas, "the data-parallel devices")
    require_divisor(
        experiment, "parallel.context", parallel.context, experiment.data.seq_length, "the tokens of a row"
    )
    if parallel.shard in ("auto", "weights"):
        group = parallel.shard_ranks or replicas
        require_divisor(experiment, "parallel.expert", parallel.expert, group, "parallel.shard_ranks")
    else:
        group = 1
        for name in ("context", "expert"):
            if getattr(parallel, name) > 1:
                raise experiment.error(
                    f"MaxText always splits the weights over the devices of parallel.{name}. Use auto.",
                    "parallel.shard",
                )
        if parallel.shard_ranks not in (None, replicas):
            raise experiment.error(
                "MaxText splits the optimizer's state over all data-parallel devices. "
                "Groups need parallel.shard weights.",
                "parallel.shard_ranks",
            )
    _check_width(request, group)
    return {
        # One flat mesh, whose inner axes fall on the devices of one host.
        "num_slices": 1,
        "ici_data_parallelism": replicas // group,
        "ici_fsdp_parallelism": group // parallel.expert,
        "shard_optimizer_over_data": splits_only_the_optimizer(request),
        # Reordering the tokens pays only with a kernel that skips masked blocks across devices.
        "context_parallel_load_balance": False,
        # The layout is the user's choice, and MaxText's check refuses small models for their norms alone.
        "sharding_tolerance": 1.0,
    }


def splits_only_the_optimizer(request: Request) -> bool:
    return request.experiment.parallel.shard == "optimizer" and request.layout.data_parallel > 1


def batch_sizes(request: Request) -> dict[str, Any]:
    layout = request.layout
    rows = layout.micro_batch_size * layout.data_parallel
    share = rows / layout.world_size
    if int(share * layout.world_size) < rows:  # MaxText multiplies back and rounds down
        share = math.nextafter(share, math.inf)
    return {"per_device_batch_size": share, "gradient_accumulation_steps": layout.micro_batches}


def _check_width(request: Request, group: int) -> None:
    experiment = request.experiment
    model, parallel = experiment.model, experiment.parallel
    require_divisor(experiment, "parallel.tensor", parallel.tensor, model.vocab_size, "model.vocab_size")
    require_divisor(experiment, "parallel.tensor", parallel.tensor, model.hidden_size, "model.hidden_size")
    if model.hidden_size % (pieces := group * parallel.context):
        raise experiment.error(
            f"MaxText splits weights along model.hidden_size ({model.hidden_size}), which {pieces} devices "
            "do not divide. Choose a parallel.shard_ranks that does, or parallel.shard none.",
            *("parallel.shard_ranks", "parallel.shard", "parallel.context", "launch.processes"),
        )
