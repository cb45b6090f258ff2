"""Where a frozen stage keeps its LoRA adapters: each tensor under core's name, so a checkpoint needs no map."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from primus_core.training import Run, Weights
from primus_kernels.layers.token_rows import TokenRows
from primus_megatron.model.host import MegatronHost
from primus_megatron.model.layer import expert_shard
from primus_megatron.model.names import recipes

_EMBEDDING_ROWS, _OUTPUT_ROWS = "model.embed_tokens.token_rows", "lm_head.token_rows"


class StageAdapters(torch.nn.Module):
    def __init__(self, host: MegatronHost, run: Run, *, first: bool, last: bool) -> None:
        super().__init__()
        assert run.experiment.lora
        self._host, self._initial, tied = host, run.initial_adapter(), run.experiment.model.tie_embeddings
        self._tensors: dict[str, torch.nn.Parameter] = {}
        self._second_copy = tied and not first
        self._tokens: Sequence[int] = run.experiment.lora.tokens or ()
        self._head_rows = _EMBEDDING_ROWS if tied else _OUTPUT_ROWS
        whole = recipes(run.experiment.model).items() if run.experiment.lora.train else ()
        self._whole_keys = {key for key, recipe in whole if recipe.rows.keys() <= host.lora.keys()}
        for name in [
            each for each in [_EMBEDDING_ROWS] * first + [self._head_rows] * last if each in host.lora
        ]:
            # As for Megatron's tied embedding: a bucket of its own on both stages, and one count in the norm.
            shared = {"shared_embedding": True, "shared": self._second_copy} if tied and first != last else {}
            vars(self.add(name)).update(shared)

    def add(self, name: str) -> Tensor:
        if name not in self._tensors:
            value, experts = torch.from_numpy(self._initial(name)), self._host.expert
            made = self._tensors[name] = self._host.empty(
                value.shape, "expert" if value.ndim == 3 else "none"
            )
            made.data.copy_(value.chunk(experts.size)[experts.rank] if value.ndim == 3 else value)
            self.register_parameter(name.replace(".", "/"), made)
        return self._tensors[name]

    def over(self, base: Weights) -> Weights:
        """An adapter that goes on training brings its own values for what `lora.train` selects."""
        return lambda name: (self._initial if name in self._host.lora else base)(name)

    def attach(self, stage: Any) -> None:
        stage.requires_grad_(False)
        for entry in self.whole(stage).values():
            entry.data.requires_grad_()
        if _EMBEDDING_ROWS in self._tensors and stage.pre_process:
            table = stage.embedding.word_embeddings
            rows = self._token_rows(_EMBEDDING_ROWS, table.weight)
            # Under sequence parallelism the embedding's output is sequence-first already.
            table.register_forward_hook(
                lambda table, ids, embedded: rows.after_lookup(
                    ids[0].T if table.reduce_scatter_embeddings else ids[0], embedded
                )
            )
        if self._head_rows in self._tensors and stage.post_process:
            own = stage.output_layer.weight
            frozen = stage.shared_embedding_or_output_weight() if own is None else own
            stage.output_layer.token_rows = self._token_rows(self._head_rows, frozen)
        stage.adapters = self

    def _token_rows(self, name: str, frozen: Tensor) -> TokenRows:
        return TokenRows(self._host, self._tokens, lambda: self._tensors[name], lambda: frozen)

    def sharded(self) -> dict[str, ShardedTensor]:
        groups, found = self._host.groups, {}
        for name, tensor in self._tensors.items():
            replica = (
                int(self._second_copy and name == _EMBEDDING_ROWS),
                groups.tp.rank(),
                groups.dp_cp.rank(),
            )
            found[name] = (
                expert_shard(name, tensor, groups)
                if tensor.ndim == 3
                else ShardedTensor.from_rank_offsets(name, tensor, replica_id=replica)
            )
        return found

    def whole(self, stage: Any) -> dict[str, Any]:
        """The stage's own tensors that train, as any checkpoint of Megatron's has them."""
        if not self._whole_keys:
            return {}
        state = GPTModel.sharded_state_dict(stage, metadata={"dp_cp_group": self._host.groups.dp_cp})
        return {name: entry for name, entry in state.items() if entry.key in self._whole_keys}

    @torch.no_grad()
    def load(self, stage: Any, saved: dict[str, Tensor]) -> None:
        whole = {name: entry.data for name, entry in self.whole(stage).items()}
        for name, tensor in (self._tensors | whole).items():
            tensor.copy_(saved[name])

    @property
    def tied_rows(self) -> Tensor | None:
        """The trained rows of the embedding, on a stage that reads or predicts with them."""
        return self._tensors.get(_EMBEDDING_ROWS)
