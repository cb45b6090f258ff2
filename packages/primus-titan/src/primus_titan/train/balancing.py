"""What the expert layers need once a step: their balance loss reported, and their bias moved."""

from typing import Any

import torch
import torch.distributed as dist

from primus_core.backend import Experiment
from primus_titan.model.decoder import Decoder
from primus_titan.model.experts import Mixture


class Balancing:
    def __init__(self, parts: list[Decoder], dims: Any, experiment: Experiment) -> None:
        model, rows = experiment.model, experiment.train.global_batch_size
        self._layers = [module for part in parts for module in part.modules() if isinstance(module, Mixture)]
        self._rows = dims.get_optional_mesh("loss")
        self._zero = torch.zeros((), device=parts[0].rope_cache.device)
        # Tensor-parallel ranks each route the same rows.
        self._terms = rows * dims.tp * sum(map(model.has_experts, range(model.num_layers)))
        for layer in self._layers:
            layer.row_weight = 1 / (rows * dims.tp)

    @torch.no_grad()
    def finish_step(self) -> float | None:
        """The balance loss before its weight, as a mean over rows and layers. None for a dense model."""
        if not self._terms:
            return None
        total = sum((layer.imbalance for layer in self._layers), self._zero).clone()
        dist.all_reduce(total)
        if self._layers and self._layers[0].settings.expert_bias:
            self._move_biases()
        for layer in self._layers:
            layer.load.zero_()
            layer.imbalance.zero_()
        return float(total / self._terms)

    def _move_biases(self) -> None:
        loads = torch.stack([layer.load for layer in self._layers])
        if self._rows is not None:
            dist.all_reduce(loads, group=self._rows.get_group())
        for layer, load in zip(self._layers, loads, strict=True):
            layer.expert_bias += layer.settings.bias_update_rate * (load.sum() - load * len(load)).sign()
