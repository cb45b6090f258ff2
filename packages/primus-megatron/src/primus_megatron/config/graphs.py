"""When the layers are replayed from CUDA graphs."""

from math import prod
from typing import Any

from primus_core.backend import Experiment, Layer, layer_specs

# Python needs up to 2 ms for a layer, in which an H100 does this much. Larger layers keep the GPU busy as it is.
_LAYER_FLOPS = 1.2e12
_EXPERT_LAYER_FLOPS = 8e12  # With experts a slow host needs 14 ms.
_MOST_MICRO_BATCHES = 32  # with experts, where each has graphs of its own
_WIDEST_PACKED_HEAD = 256  # wider ones attend sample by sample, at lengths that only the host knows


def wants_graphs(experiment: Experiment, rows: int) -> bool:
    """For a micro-batch of so many rows."""
    model = experiment.model
    weights = max(_active_weights(layer, model.hidden_size) for layer in layer_specs(model))
    most = _EXPERT_LAYER_FLOPS if model.moe else _LAYER_FLOPS
    return experiment.train.cuda_graphs and 6 * weights * rows * experiment.data.seq_length <= most


def _active_weights(layer: Layer, hidden: int) -> int:
    dense = sum(map(prod, layer.tensors(hidden).values()))
    moe = layer.moe
    return dense + (moe.router.top_k * sum(map(prod, moe.expert_tensors(hidden).values())) if moe else 0)


def obstacle(experiment: Experiment, rows: int) -> str | None:
    train, parallel, native, lora = experiment.train, experiment.parallel, experiment.native, experiment.lora
    split = parallel.tensor * parallel.context * parallel.pipeline > 1 or parallel.shard == "weights"
    obstacles = {
        "layers without Primus's kernels": train.kernels in ("stock", "reference"),
        "tensors that pass between layers": experiment.model.per_layer_input_size
        or experiment.model.kv_shared_layers,
        "a model that is split among ranks": split,
        "activation checkpointing": train.recompute != "none" or train.offload,
        "dropout": native.get("hidden_dropout") or native.get("attention_dropout") or (lora and lora.dropout),
        "a chosen attention_backend": native.get("attention_backend", "auto") != "auto",
        f"packed rows with heads over {_WIDEST_PACKED_HEAD}": experiment.packed
        and any(
            getattr(each.mixer, "head_dim", 0) > _WIDEST_PACKED_HEAD for each in layer_specs(experiment.model)
        ),
    }
    if experiment.model.moe:
        obstacles |= _obstacles_to_experts(experiment, rows)
    return next((name for name, found in obstacles.items() if found), None)


def _obstacles_to_experts(experiment: Experiment, rows: int) -> dict[str, Any]:
    model = experiment.model
    return {
        "experts on packed or padded rows": experiment.packed or experiment.objective.conversations,
        "experts with LoRA or MTP layers": experiment.lora or model.mtp_layers,
        "experts other than plain SwiGLU": any(
            moe.activation != "swiglu" or moe.swiglu_limit or moe.linear_bias or moe.weigh_inputs
            for layer in layer_specs(model)
            if (moe := layer.moe)
        ),
        f"experts with over {_MOST_MICRO_BATCHES} micro-batches a step": experiment.train.global_batch_size
        > _MOST_MICRO_BATCHES * rows,
    }


def replays_graphs(experiment: Experiment, rows: int) -> bool:
    """The cheaper question comes first, since a search asks for each layout."""
    return not obstacle(experiment, rows) and wants_graphs(experiment, rows)
