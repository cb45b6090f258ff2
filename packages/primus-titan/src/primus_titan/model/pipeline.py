"""Cutting the model into stages, and keeping a tied embedding tied across them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.distributed.pipeline_parallel import generate_llm_fqn_per_model_part, pipeline_llm

from primus_titan.model.decoder import Decoder
from primus_titan.model.parallelize import Dims
from primus_titan.model.shards import local


def pipeline(virtual_stages: int, model: Decoder, dims: Dims, job_config: Any, *rest: Any) -> Any:
    settings = job_config.parallelism
    stages = generate_llm_fqn_per_model_part(
        dims.pp * virtual_stages,
        model.n_layers,
        settings.pipeline_parallel_first_stage_less_layers,
        settings.pipeline_parallel_last_stage_less_layers,
    )
    if model.description.tie_embeddings:
        stages[-1].append("tok_embeddings")
    settings.module_fqns_per_model_part = stages
    return pipeline_llm(model, dims, job_config, *rest)


class TiedEmbedding:
    """The first stage owns the embedding, and the last holds a copy as its head.

    The copy hands over its gradient before clipping, and gets the new weights after the update. So it counts
    once in the norm, has no optimizer state, and is the same tensor in a checkpoint.
    """

    def __init__(self, parts: list[Decoder], dims: Dims) -> None:
        tied = parts[0].description.tie_embeddings and dims.pp_enabled
        holders = [part for part in parts if tied and part.tok_embeddings is not None]
        self.original = next((part.head for part in holders if part.norm is None), None)
        self.copy = next((part.head for part in holders if part.norm is not None), None)
        self._dims = dims

    @torch.no_grad()
    def collect_gradient(self) -> None:
        sent = None if self.copy is None else self.copy.grad
        kept = None if self.original is None else self.original.grad
        arrived = None if kept is None else torch.empty_like(local(kept))
        self._move(sent, arrived, source=self._dims.pp - 1, target=0)
        if kept is not None and arrived is not None:
            local(kept).add_(arrived)
        if self.copy is not None:
            self.copy.grad = None

    @torch.no_grad()
    def share_weights(self) -> None:
        self._move(self.original, self.copy, source=0, target=self._dims.pp - 1)

    def _move(self, sent: Tensor | None, into: Tensor | None, source: int, target: int) -> None:
        if sent is not None and into is not None:  # a V-shaped schedule has both ends on one rank
            local(into).copy_(local(sent))
        elif sent is not None:
            self._wait_for(dist.isend, sent, target)
        elif into is not None:
            self._wait_for(dist.irecv, into, source)

    def _wait_for(self, transfer: Any, tensor: Tensor, peer: int) -> None:
        group = self._dims.get_mesh("pp").get_group()
        for work in dist.batch_isend_irecv(
            [dist.P2POp(transfer, local(tensor), group=group, group_peer=peer)]
        ):
            work.wait()
