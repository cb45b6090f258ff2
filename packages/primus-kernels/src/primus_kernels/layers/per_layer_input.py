"""Gemma 4's per-layer embeddings. Their tensors are whole on every tensor rank, which has its own tokens."""

import torch
from torch import Tensor

from primus_kernels import geglu
from primus_kernels.layers.host import Projection, Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.lookup import look_up
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.norm import RMSNorm
from primus_kernels.layers.shared_prompts import distinct


class PerLayerInput:
    def __init__(self, scope: Scope, number: int, *, width: int, table: tuple[int, int] | None) -> None:
        host = self._host = scope.host
        self._number, self._width, self.embeds = number, width, table is not None
        self._key = id(host), "per-layer inputs"
        self._gate = Linear(scope, {"input_gate": width}, host.hidden_size, "none")
        self._projection = Linear(scope, {"projection": host.hidden_size}, width, "none")
        self.post_norm = RMSNorm(scope / "post_norm")
        if table:
            tokens, every = table[0], table[1] * width
            self._table = host.weights(
                scope.owner, Projection({f"{scope.prefix}table": tokens}, every, "none", embedding=True)
            )
            self._from_stream = Linear(scope, {"stream_projection": every}, host.hidden_size, "none")
            self._stream_norm = RMSNorm(scope / "stream_norm", width)

    def embed(self, stream: Tensor, batch: MicroBatch) -> None:
        """Every layer's input: a mix of the token's row and a projection of its usual embedding."""
        host, by_layer = self._host, (-1, self._width)
        ids = batch.tokens.T.chunk(host.tensor.size)[host.tensor.rank].contiguous()
        ids = distinct(ids, batch.repeats if host.shares_prompts else None)
        with self._table.matrix() as (table, buffer):
            rows = look_up(ids, table, buffer, host.impl).unflatten(-1, by_layer)
        projected = (self._from_stream(stream) * host.hidden_size**-0.5).unflatten(-1, by_layer)
        mixed = torch.add(self._stream_norm(projected), rows, alpha=self._width**0.5) * 0.5**0.5
        batch.carry(self._key, mixed.unbind(2), stream)

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        gate_and_input = torch.cat([self._gate(x), batch.carried[self._key][self._number]], -1)
        return self._projection(geglu(gate_and_input, impl=self._host.impl))
