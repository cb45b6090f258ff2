"""TorchTitan as `primus project` sees it."""

from typing import Any

from primus_core.backend import EngineTraits, even_partition

_FEWER = tuple(f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last"))


def _partitions_to_try(layers: int, ranks: int, virtual: int) -> list[dict[str, Any]]:
    return [{}, dict.fromkeys(_FEWER, 1)] if layers + 2 >= 2 * ranks * virtual else [{}]


TRAITS = EngineTraits(
    splits_experts=False,
    zero_bubble=True,
    eager=True,
    partition_keys=_FEWER,
    partition=lambda experiment: even_partition(experiment, *(experiment.native.get(k, 0) for k in _FEWER)),
    partitions_to_try=_partitions_to_try,
)
