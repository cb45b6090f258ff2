"""An all-to-all in two halves, so that other work can run while the rows travel, forward and backward."""

from typing import Any

import torch
from torch import Tensor


class Exchange:
    """What is computed between `start` and `finish` has its backward between theirs too."""

    def __init__(self, group: Any, sent: list[int], received: list[int]) -> None:
        self._group, self._sent, self._received = group, sent, received
        self._under_way: list[tuple[Any, Tensor]] = []

    def start(self, rows: Tensor) -> Tensor:
        """An empty tensor for `finish`, which only links the two in the graph."""
        link: Tensor = _Start.apply(rows, self)
        return link

    def finish(self, link: Tensor) -> Tensor:
        rows: Tensor = _Finish.apply(link, self)
        return rows

    def send(self, rows: Tensor, *, back: bool) -> Tensor:
        sent, received = (self._received, self._sent) if back else (self._sent, self._received)
        arriving = rows.new_empty(sum(received), *rows.shape[1:])
        work = torch.distributed.all_to_all_single(
            arriving, rows.contiguous(), received, sent, self._group, async_op=True
        )
        self._under_way.append((work, arriving))
        return rows.new_empty(0)

    def wait(self) -> Tensor:
        work, arrived = self._under_way.pop()
        work.wait()
        return arrived


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.send(rows, back=False)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.wait(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.send(grad, back=True), None
