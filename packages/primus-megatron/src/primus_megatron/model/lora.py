"""Low-rank adapters on a frozen stage.

Each of core's adapter tensors is one parameter under its own name. It is whole on every tensor-parallel rank,
which uses its part and has Megatron sum the gradient. So a checkpoint needs no map, and fits any layout.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from primus_core.training import Run
from primus_megatron.model.low_rank import GroupedLowRank, LowRank
from primus_megatron.model.names import Recipe, recipes
from primus_megatron.model.parameters import parameter
from primus_megatron.model.token_rows import TokenRows

_EMBEDDING_ROWS, _OUTPUT_ROWS = "model.embed_tokens.token_rows", "lm_head.token_rows"
_EXPERT_STACKS = {
    "mlp.experts.gate_up": "mlp.experts.gate_up_proj",
    "mlp.experts.down": "mlp.experts.down_proj",
}


class Adapters(torch.nn.Module):
    """Freezes a stage, and puts adapters on its linear layers."""

    def __init__(self, stage: Any, run: Run) -> None:
        super().__init__()
        model, lora = run.experiment.model, run.experiment.lora
        assert lora
        self.scale, self.dropout = lora.scale, lora.dropout
        self._config, self._groups = stage.config, stage.pg_collection
        self._shapes, self._first = lora.shapes(model), run.first_adapter()
        self._tensors: dict[str, torch.nn.Parameter] = {}
        stage.requires_grad_(False)
        self._second_copy = model.tie_embeddings and not stage.pre_process
        if lora.tokens:
            self._adapt_tokens(stage, lora.tokens, tied=model.tie_embeddings)
        known = recipes(model)
        for layer in stage.decoder.layers:
            number = layer.layer_number - 1
            for path, weight in layer.named_parameters():
                if path in _EXPERT_STACKS:
                    if pair := self._pair(f"model.layers.{number}.{_EXPERT_STACKS[path]}"):
                        weight.adapter = GroupedLowRank(self, *pair)
                elif recipe := known.get(f"decoder.layers.{number}.{path}"):
                    self._adapt(layer.get_submodule(path.rpartition(".")[0]), path, weight, recipe)

    def sharded(self) -> dict[str, ShardedTensor]:
        groups, found = self._groups, {}
        for name, tensor in self._tensors.items():
            if tensor.ndim == 3:
                share, replica = [(0, groups.ep.rank(), groups.ep.size())], (0, 0, groups.expt_dp.rank())
            else:
                copy = int(self._second_copy and name == _EMBEDDING_ROWS)
                share, replica = [], (copy, groups.tp.rank(), groups.dp_cp.rank())
            found[name] = ShardedTensor.from_rank_offsets(name, tensor, *share, replica_id=replica)
        return found

    @torch.no_grad()
    def load(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(saved[name])

    @property
    def tied_rows(self) -> Tensor | None:
        """The trained rows of the embedding, on a stage that reads or predicts with them."""
        return self._tensors.get(_EMBEDDING_ROWS)

    def _adapt_tokens(self, stage: Any, tokens: Sequence[int], *, tied: bool) -> None:
        if stage.pre_process:
            table = stage.embedding.word_embeddings
            rows = TokenRows(self._tensor(_EMBEDDING_ROWS), tokens, table.weight, self._groups.tp)
            table.register_forward_hook(rows.after_lookup)
        if stage.post_process:
            frozen = stage.shared_embedding_or_output_weight() if tied else stage.output_layer.weight
            trained = self._tensor(_EMBEDDING_ROWS if tied else _OUTPUT_ROWS)
            stage.output_layer.token_rows = TokenRows(trained, tokens, frozen, self._groups.tp)
        if tied and stage.pre_process != stage.post_process:
            # As for Megatron's tied embedding: a bucket of its own on both stages, and one count in the norm.
            vars(self._tensors[_EMBEDDING_ROWS]).update(shared_embedding=True, shared=self._second_copy)

    def _adapt(self, owner: Any, path: str, weight: Any, recipe: Recipe) -> None:
        pairs = {
            name: self._pair(name.removesuffix(".weight")) for name in recipe.rows if name.endswith(".weight")
        }
        if not any(pairs.values()):
            return
        ranks, rank = self._groups.tp.size(), self._groups.tp.rank()
        total = sum(recipe.rows.values())
        rows, columns = np.arange(total) if recipe.order is None else recipe.order, slice(None)
        if isinstance(owner, ColumnParallelLinear):
            # A rank's share of a gated projection is its part of the gate, then its part of the rest.
            rows = rows.reshape(2 if "linear_fc1" in path else 1, ranks, -1)[:, rank].ravel()
        elif isinstance(owner, RowParallelLinear):
            columns = slice(rank * weight.size(1), (rank + 1) * weight.size(1))
        order = None
        if not np.array_equal(rows, np.arange(total)):
            order = torch.from_numpy(rows).to(torch.cuda.current_device())
        parts = [pair or recipe.rows[name] for name, pair in pairs.items()]
        weight.adapter = LowRank(self, parts, order, columns)
        if isinstance(owner, ColumnParallelLinear | RowParallelLinear):
            weight.adapter.frozen_product = vars(owner).get("_forward_impl")
            owner._forward_impl = weight.adapter.parallel_linear

    def _pair(self, linear: str) -> tuple[Tensor, Tensor] | None:
        if f"{linear}.lora_A" not in self._shapes:
            return None
        return self._tensor(f"{linear}.lora_A"), self._tensor(f"{linear}.lora_B")

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            value, marks = torch.from_numpy(self._first(name)), {}
            if value.ndim == 3:
                value = value.chunk(self._groups.ep.size())[self._groups.ep.rank()]
                marks = {"allreduce": False, "sequence_parallel": False}  # as the experts' own weights
            made = self._tensors[name] = parameter(self._config, *value.shape, **marks)
            made.data.copy_(value)
            self.register_parameter(name.replace(".", "/"), made)
        return self._tensors[name]
