"""All-to-alls that are started and awaited apart, so that other work runs meanwhile, forward and backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


class Exchange:
    """Rows go out to other ranks in pieces, and each piece's results come home.

    What is computed between a send and its receive has its backward between theirs too. A send returns an empty
    tensor, which only links the two in the graph.
    """

    def __init__(self, group: Any, sent: Sequence[list[int]], received: Sequence[list[int]]) -> None:
        """For each piece, how many rows go out to each rank, and how many come from it."""
        self._group, self._sent, self._received = group, sent, received
        self._sizes = list(map(sum, sent))
        self._outbound: dict[int, tuple[Any, Tensor]] = {}
        self._inbound: list[Any] = []
        self._home: Tensor | None = None

    def send(self, rows: Tensor) -> Tensor:
        return _step(self._start_out, self._wait_home, rows)

    def receive(self, piece: int, link: Tensor) -> Tensor:
        return _step(partial(self._wait_out, piece), partial(self._start_home, piece), link)

    def send_back(self, piece: int, rows: Tensor) -> Tensor:
        return _step(partial(self._start_home, piece), partial(self._wait_out, piece), rows)

    def receive_back(self, links: Sequence[Tensor]) -> Tensor:
        """In the order in which the rows were sent."""
        return _step(self._wait_home, partial(self._start_out, order=reversed), *links)

    def _start_out(self, rows: Tensor, order: Callable[..., Any] = iter) -> Tensor:
        pieces = rows.contiguous().split(self._sizes)
        for piece in order(range(len(pieces))):
            arriving = rows.new_empty(sum(self._received[piece]), *rows.shape[1:])
            work = self._start(arriving, pieces[piece], self._received[piece], self._sent[piece])
            self._outbound[piece] = work, arriving
        return rows.new_empty(0)

    def _wait_out(self, piece: int, link: Tensor) -> Tensor:
        work, arrived = self._outbound.pop(piece)
        work.wait()
        return arrived

    def _start_home(self, piece: int, rows: Tensor) -> Tensor:
        if self._home is None:
            self._home = rows.new_empty(sum(self._sizes), *rows.shape[1:])
        arriving = self._home.split(self._sizes)[piece]
        self._inbound.append(
            self._start(arriving, rows.contiguous(), self._sent[piece], self._received[piece])
        )
        return rows.new_empty(0)

    def _wait_home(self, link: Tensor) -> Tensor:
        while self._inbound:
            self._inbound.pop().wait()
        home, self._home = self._home, None
        assert home is not None
        return home

    def _start(self, arriving: Tensor, leaving: Tensor, received: list[int], sent: list[int]) -> Any:
        return torch.distributed.all_to_all_single(
            arriving, leaving, received, sent, self._group, async_op=True
        )


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[[Tensor], Tensor], backward: Any, *inputs: Tensor) -> Tensor:
        ctx.run, ctx.count = backward, len(inputs)
        return forward(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *[ctx.run(grad)] * ctx.count


_step: Callable[..., Tensor] = _Step.apply
