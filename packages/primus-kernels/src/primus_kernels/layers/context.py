"""Context parallelism: the ranks trade their tokens of all heads for all tokens of some heads (Ulysses)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from primus_kernels.layers.groups import Group
from primus_kernels.layers.host import Host


class HeadExchange:
    """Each run of `ways` neighbouring ranks splits the heads. If there are several runs, they split the queries."""

    def __init__(self, context: Group, heads: int) -> None:
        self._context, self.ways = context, math.gcd(heads, context.size)
        self._run, self.share = divmod(context.rank, self.ways)
        self.runs = context.size // self.ways

    def to_heads(self, shares: Tensor) -> Tensor:
        """From [ways, own tokens, ...] to this rank's share of its run's tokens, in the row's order."""
        return _in_row_order(self._within_run(shares.flatten(0, 1)), self.ways)

    def to_heads_of_row(self, shares: Tensor) -> Tensor:
        """The same for all the tokens of the row."""
        sent = shares.expand(self.runs, *shares.shape).flatten(0, 2)
        sizes = [shares.size(1)] * self._context.size
        return _in_row_order(self._context.all_to_all(sent, sizes, sizes), self._context.size)

    def to_tokens(self, x: Tensor) -> Tensor:
        """From [the run's tokens, batch, width] back to [own tokens, batch, ways * width]."""
        pieces = x.chunk(2 * self.ways)
        sent = torch.cat([pieces[index] for rank in range(self.ways) for index in (rank, -1 - rank)])
        return self._within_run(sent).unflatten(0, (self.ways, -1)).movedim(0, -2).flatten(-2)

    def query_ranges(self, length: int) -> list[tuple[int, int]]:
        """Where the run's tokens lie in a row. As in `context_pieces`, one half is early and one late."""
        half = length // (2 * self.runs)
        return [(index * half, (index + 1) * half) for index in (self._run, 2 * self.runs - 1 - self._run)]

    def _within_run(self, x: Tensor) -> Tensor:
        sizes = [len(x) // self.ways * (rank // self.ways == self._run) for rank in range(self._context.size)]
        return self._context.all_to_all(x, sizes, sizes) if self.ways > 1 else x


def head_shares(x: Tensor, ways: int) -> Tensor:
    """From [..., heads, width] to [ways, ..., some heads, width]. A head that serves several shares is repeated."""
    *leading, heads, width = x.shape
    repeated = x.unsqueeze(-2).expand(*leading, heads, ways // math.gcd(heads, ways), width)
    return repeated.reshape(*leading, ways, -1, width).movedim(-3, 0)


def free_until_backward(host: Host, made: Tensor, make: Callable[[], Tensor], output: Tensor) -> None:
    """Free the storage of `made`, which ops have saved, and fill it from `make()` when `output` has its gradient."""
    if host.checkpointed or not output.requires_grad or torch._C._current_graph_task_id() >= 0:
        return  # a layer that is being recomputed goes backward at once
    freed, size = [made.data], made.untyped_storage().size()
    made.untyped_storage().resize_(0)

    @torch.no_grad()
    def refill(grad: Tensor) -> None:
        if freed:  # the hook outlives the backward, and must not keep the storage
            target = freed.pop()
            target.untyped_storage().resize_(size)
            target.copy_(make())

    output.register_hook(refill)


def _in_row_order(arrived: Tensor, ranks: int) -> Tensor:
    pieces = arrived.chunk(2 * ranks)
    return torch.cat([*pieces[::2], *pieces[::-2]])
