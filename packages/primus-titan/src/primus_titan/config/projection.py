"""TorchTitan as `primus project` sees it."""

from typing import Any

from primus_core.backend import EngineTraits
from primus_titan.config.layout import FEWER, partition


def _partitions_to_try(layers: int, ranks: int, virtual: int) -> list[dict[str, Any]]:
    return [{}, dict.fromkeys(FEWER, 1)] if layers + 2 >= 2 * ranks * virtual else [{}]


TRAITS = EngineTraits(
    splits_experts=False,
    tuned_layers=True,
    zero_bubble=True,
    eager=True,
    partition_keys=FEWER,
    partition=partition,
    partitions_to_try=_partitions_to_try,
)
