"""The `parallel` section in TorchTitan's terms, and the layouts that it cannot run."""

from typing import Any

from primus_core.backend import (
    Experiment,
    Model,
    Request,
    balanced_partition,
    check_layer_layout,
    even_partition,
    require_divisor,
)

FEWER = tuple(f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last"))
RESHARD = "parallelism.fsdp_reshard_after_forward"


def padded_vocabulary(model: Model) -> int:
    """Aligned for the matmuls, and the same on every layout, so that any of them loads a checkpoint."""
    return -(-model.vocab_size // 128) * 128


def partition(experiment: Experiment) -> list[int]:
    """By TorchTitan's own rule if the file has one of its keys."""
    if any(key in experiment.native for key in FEWER):
        return even_partition(experiment, *(experiment.native.get(key, 0) for key in FEWER))
    return balanced_partition(experiment)


def _shard_ranks(request: Request) -> int:
    parallel = request.experiment.parallel
    return 1 if parallel.shard == "none" else parallel.shard_ranks or request.layout.data_parallel


def splits_weights(request: Request) -> bool:
    """Otherwise each rank keeps whole weights and gradients through a step, and reduces them once."""
    parallel = request.experiment.parallel
    asked = parallel.shard in ("auto", "weights") and parallel.pipeline == 1
    return asked and _shard_ranks(request) * parallel.context > 1


def layout_settings(request: Request) -> dict[str, Any]:
    parallel, layout = request.experiment.parallel, request.layout
    own = request.experiment.native
    _check_splits(request)
    _check_parts(request)
    settings = {
        "parallelism.data_parallel_shard_degree": _shard_ranks(request),
        "parallelism.data_parallel_replicate_degree": layout.data_parallel // _shard_ranks(request),
        RESHARD: own.get(RESHARD, "default") if splits_weights(request) else "never",
        "training.local_batch_size": layout.micro_batch_size,
    }
    if parallel.pipeline == 1:
        return settings
    _check_pipeline(request)
    schedules = {
        "1f1b": "Interleaved1F1B" if parallel.virtual_stages > 1 else "1F1B",
        "zb-h1": "InterleavedZeroBubble",
        "zbv": "ZBVZeroBubble",
    }
    return settings | {
        # A pipeline takes a rank's whole share of the step, and cuts it into micro-batches itself.
        "training.local_batch_size": layout.micro_batch_size * layout.micro_batches,
        "parallelism.pipeline_parallel_microbatch_size": layout.micro_batch_size,
        "parallelism.pipeline_parallel_schedule": schedules[parallel.schedule],
    }


def _check_splits(request: Request) -> None:
    experiment, parallel = request.experiment, request.experiment.parallel
    rows, length = padded_vocabulary(experiment.model), experiment.data.seq_length
    require_divisor(experiment, "parallel.tensor", parallel.tensor, rows, "the padded vocabulary")
    check_layer_layout(experiment)
    tokens = length // parallel.context
    require_divisor(experiment, "parallel.tensor", parallel.tensor, tokens, "the tokens of a row")
    if parallel.shard == "none" and parallel.context > 1:
        problem = "TorchTitan always splits the optimizer's state over the context ranks. Use optimizer."
        raise experiment.error(problem, "parallel.shard")
    if parallel.shard == "weights" and parallel.pipeline > 1:
        problem = "a pipeline keeps its stages' weights and gradients whole through a step. Use optimizer."
        raise experiment.error(problem, "parallel.shard")


def _check_parts(request: Request) -> None:
    experiment, parallel, model = request.experiment, request.experiment.parallel, request.experiment.model
    if not model.moe:
        return
    if (ranks := _shard_ranks(request) * parallel.context) % parallel.expert:
        raise experiment.error(
            f"TorchTitan shares the experts among the {ranks} rank(s) that split one copy of the model, "
            f"and parallel.expert is {parallel.expert}",
            *("parallel.shard_ranks", "parallel.shard", "parallel.expert"),
        )


def _check_pipeline(request: Request) -> None:
    experiment, parallel = request.experiment, request.experiment.parallel
    if parallel.schedule == "zbv" and parallel.virtual_stages != 2:
        problem = "zbv puts two pieces of the model on each rank. Set parallel.virtual_stages to 2."
        raise experiment.error(problem, "parallel.virtual_stages", "parallel.schedule")
    stages, layers = len(partition(experiment)), experiment.model.num_layers
    less = {key: experiment.native[key] for key in FEWER if key in experiment.native}
    each = (layers + sum(less.values())) // stages
    if less and not each:
        problem = f"{stages} stages need at least as many layers, and the model has {layers}"
        raise experiment.error(problem, "parallel.virtual_stages", "parallel.pipeline")
    for key, fewer in less.items():
        if not 0 <= fewer <= each:
            raise experiment.error(
                f"expected 0 to {each}, the layers of a stage; got {fewer}", f"titan.{key}"
            )
    count = request.layout.micro_batches
    plain = parallel.schedule == "1f1b" and parallel.virtual_stages == 1
    if count < parallel.pipeline or (count % parallel.pipeline and not plain):
        raise experiment.error(
            f"this schedule needs {'at least' if plain else 'a multiple of'} {parallel.pipeline} "
            f"micro-batches in a step, and this run has {count}",
            *("train.micro_batch_size", "train.global_batch_size", "parallel.pipeline"),
        )
