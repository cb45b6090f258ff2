"""`parallel.shard: weights`: a stage under torch's FSDP2, in the place of Megatron's own wrapper for it.

Megatron's wrapper accumulates gradients in bf16, averages them over ranks and not over tokens, and needs even
shards and an untied head. This one keeps the shards and their gradients in fp32, and shows them to
Megatron's optimizer as ordinary parameters.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

import torch
from megatron.core.distributed import TorchFullyShardedDataParallel
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from megatron.training import get_args
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from primus_megatron.model.shard_rows import own_rows, pieces_of


class ShardedStage(TorchFullyShardedDataParallel):
    def __init__(self, config: TransformerConfig, ddp_config: Any, module: nn.Module, **unused: Any) -> None:
        ddp_config.finalize()
        _BaseDataParallel.__init__(self, config, module)
        self.ddp_config = ddp_config
        stage = unwrap_model(module)
        group, tensor_rank = stage.pg_collection.dp_cp, stage.pg_collection.tp.rank()
        marks = {name: _shard_marks(config, whole) for name, whole in stage.named_parameters()}
        self._state = stage.sharded_state_dict(metadata={"dp_cp_group": group})
        pieces = {name: pieces_of(self._state.pop(name)) for name in marks}

        self._split(stage, group)
        self._shards: dict[str, tuple[Any, Any]] = {}
        for name, spread in stage.named_parameters():
            shard = nn.Parameter(spread.detach().to_local())
            if not len(shard):  # a tensor with fewer rows than there are ranks
                continue
            vars(shard).update(marks[name])
            self._shards[name] = shard, spread
            first = self._first_row(spread, group)
            replica = 0 if marks[name]["tensor_model_parallel"] else tensor_rank
            self._state[name] = own_rows(pieces[name], shard, first, (0, replica, 0))
        stage.sharded_state_dict = self.sharded_state_dict  # Megatron asks the unwrapped model
        if fill := vars(stage).pop("fill_shards", None):
            fill(self.sharded_state_dict())

    def _split(self, stage: Any, group: Any) -> None:
        _shard(stage, self.config, group, self.ddp_config.reshard_after_forward)

    def _first_row(self, spread: Any, group: Any) -> int:
        return group.rank() * -(-len(spread) // group.size())

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, shard) for name, (shard, _) in self._shards.items())

    def zero_grad_buffer(self) -> None:
        for shard, spread in self._shards.values():
            shard.main_grad = spread.grad = None

    def finish_grad_sync(self, force_all_reduce: bool = False) -> None:
        for shard, spread in self._shards.values():
            shard.main_grad = spread.grad.to_local()

    def scale_gradients(self, scaling_factor: Tensor) -> None:
        torch._foreach_mul_([shard.main_grad for shard in self.parameters()], scaling_factor.reshape(()))

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: copy(entry) for name, entry in self._state.items()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        for name, entry in self._state.items():
            if isinstance(entry.data, Tensor):
                entry.data.copy_(state_dict[name])


def gradient_dtype() -> torch.dtype:
    return torch.bfloat16 if get_args().grad_reduce_in_bf16 else torch.float32


def _shard_marks(config: TransformerConfig, whole: Tensor) -> dict[str, Any]:
    marks = dict(vars(whole))
    if not marks.get("allreduce", True):
        # Experts are sharded like the rest. Each tensor-parallel rank has shown them only its own tokens.
        marks.update(allreduce=True, sequence_parallel=config.sequence_parallel)
    return marks


def _shard(stage: Any, config: TransformerConfig, group: Any, reshard: bool) -> None:
    """A layer at a time, so that only one is ever whole in fp32."""
    mesh = DeviceMesh.from_group(group, torch.device(torch.cuda.current_device()).type)
    policy = MixedPrecisionPolicy(config.params_dtype, gradient_dtype(), cast_forward_inputs=False)
    # The root holds the head, which the loss reads without calling its module, and stays gathered.
    embedding = [] if stage.share_embeddings_and_output_weights else [stage.embedding]
    for unit in (*embedding, *stage.decoder.layers, stage):
        for weight in unit.parameters():
            if weight.dtype != torch.float32:
                weight.data = weight.data.float()
        sharded = fully_shard(
            unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard and unit is not stage
        )
        # Sums, which Megatron divides by the step's tokens.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    if config.recompute_granularity == "full":
        # FSDP would learn its order from the second forward passes, and fetch the wrong layer.
        layers = list(stage.decoder.layers)
        for before, layer in zip([layers[0], *layers], layers, strict=False):
            layer.set_modules_to_backward_prefetch([before])
