"""Each layer's weights and gradients, from the optimizer's fp32 shards."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.utils import to_local_if_dtensor

from primus_core.training import model_parts


@torch.no_grad()
def sums_of_squares(stages: list[Any], optimizer: Any, model: Any) -> dict[str, list[float]]:
    """For `Run.layers`. Each element counts once, by the rules of Megatron's own gradient norm."""
    parts, device = model_parts(model), stages[0].host.device
    part_of = {id(each): part for stage in stages for part, each in _parameters(stage)}
    totals = torch.zeros(len(parts), 3, device=device)
    for inner in _leaves(optimizer):
        part_of |= {id(main): part_of[id(each)] for each, main in _main_parameters(inner)}
        own = torch.zeros_like(totals)
        for main in inner.get_parameters():
            for gradient in inner._filter_grads_for_norm([main]):
                norms = [torch.linalg.vector_norm(to_local_if_dtensor(each)) for each in (main, gradient)]
                own[parts.index(part_of[id(main)])] += torch.stack([*norms, own.new_ones(())]).square()
        torch.distributed.all_reduce(own, group=inner.get_grad_stats_parallel_group())
        totals += own
    return {part: sums for part, (*sums, tensors) in zip(parts, totals.tolist(), strict=True) if tensors}


def _parameters(stage: Any) -> Iterator[tuple[str, Any]]:
    modules = {f"layers.{layer.layer_number - 1}": layer for layer in stage.decoder.layers}
    if stage.pre_process:
        modules["embedding"] = stage.embedding
    if stage.post_process:
        modules |= {"norm": stage.decoder.final_layernorm, "head": stage.output_layer}
    tied = {"head": "embedding"} if stage.share_embeddings_and_output_weights else {}
    for part, module in modules.items():
        yield from ((tied.get(part, part), each) for each in module.parameters())


def _leaves(optimizer: Any) -> Iterator[Any]:
    if not hasattr(optimizer, "chained_optimizers"):
        yield optimizer
    for inner in getattr(optimizer, "chained_optimizers", ()):
        yield from _leaves(inner)


def _main_parameters(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """Each parameter of the model that the optimizer updates through another tensor, with that tensor."""
    if optimizer.is_stub_optimizer:
        return iter(())
    if isinstance(optimizer, DistributedOptimizer):
        theirs = optimizer.model_float16_groups + optimizer.model_fp32_groups
        mains = optimizer.shard_fp32_from_float16_groups + optimizer.shard_fp32_groups
    else:
        theirs, mains = (
            getattr(optimizer, name, []) for name in ("float16_groups", "fp32_from_float16_groups")
        )
    return zip(chain(*theirs), chain(*mains), strict=True)
