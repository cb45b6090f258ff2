"""The PyTorch side of an objective: a function from the head, the hidden states and a micro-batch to a `Loss`."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from primus_kernels.layers.loss import Head
from primus_kernels.layers.micro_batch import MicroBatch

Loss = tuple[Tensor, Mapping[str, tuple[Tensor, Tensor | int]]]
"""This rank's part of the loss sum, and of each metric's sum and count. The loss's own count is the batch's."""


def cross_entropy(head: Head, hidden: Tensor, batch: MicroBatch) -> Loss:
    return head.whole_loss(hidden, batch), {}


def loss_sum(name: str, head: Head, hidden: Tensor, batch: MicroBatch, **options: Any) -> Tensor:
    """Run the function that `Objective.loss` names. A stage returns one tensor, so `batch` gets the metrics."""
    function = pkgutil.resolve_name(name if ":" in name else f"{__name__}:{name}")
    loss: Loss = function(head, hidden, batch, **options)
    total, metrics = loss
    for metric, (value, count) in metrics.items():
        batch.metrics[metric] = torch.stack([value.detach().float(), total.new_zeros(()) + count])
    return total
