"""Megatron as `primus project` sees it."""

import re
from typing import Any

from primus_core.backend import EngineTraits, Experiment, even_partition

_FIRST, _LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_LAYOUT = "pipeline_model_parallel_layout"


def _partition(experiment: Experiment) -> list[int]:
    own, ranks, virtual = experiment.native, experiment.parallel.pipeline, experiment.parallel.virtual_stages
    if layout := own.get(_LAYOUT):
        # `Et*3|(tt|)*2,L` has stages of 3, 2, 2 and 0 layers.
        text = re.sub(r"(?:\(([^()]*)\)|(.))\*(\d+)", lambda m: (m[1] or m[2] or "") * int(m[3]), str(layout))
        return [stage.count("t") for stage in text.split("|")]
    if ends := {rank: own[key] for rank, key in ((0, _FIRST), (ranks - 1, _LAST)) if own.get(key)}:
        each = (experiment.model.num_layers - sum(ends.values())) // max(ranks - len(ends), 1)
        return [ends.get(n % ranks, each) // virtual for n in range(ranks * virtual)]
    return even_partition(experiment, *(int(own.get(key) or 0) for key in _ENDS))


def _partitions_to_try(layers: int, ranks: int, virtual: int) -> list[dict[str, Any]]:
    stages = ranks * virtual
    found: list[dict[str, Any]] = [] if layers % stages else [{}]
    if (layers + 2) % stages == 0 and layers + 2 >= 2 * stages:
        found.append(dict.fromkeys(_ENDS, True))
    elif not found and virtual == 1 and (left := layers - -(-layers // ranks) * (ranks - 2)) >= 2:
        found.append({_FIRST: left - left // 2, _LAST: left // 2})
    return found


TRAITS = EngineTraits(
    fsdp=False,
    splits_experts=False,
    sequence_parallel_key="sequence_parallel",
    eager=True,
    caches_fp8_weights=True,
    activations_checked=True,
    partition_keys=(_FIRST, _LAST, *_ENDS, _LAYOUT),
    partition=_partition,
    partitions_to_try=_partitions_to_try,
)
