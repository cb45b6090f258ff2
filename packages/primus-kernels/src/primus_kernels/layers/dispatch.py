"""Expert parallelism: routed rows travel to the ranks that hold their experts, and back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from primus_kernels import moe_reorder_chunks
from primus_kernels.layers.exchange import Exchange
from primus_kernels.layers.host import Host

Experts = Callable[[Tensor, Tensor], Tensor]
"""From rows in expert order, and the row at which each expert ends, to their results."""


class Dispatcher:
    """To overlap the all-to-all, the rows go in two pieces: one travels while the experts run on the other.

    Each piece is for half of every rank's experts, so no GEMM shrinks. A rank's only expert gets half the tokens.
    """

    def __init__(self, host: Host, experts: int) -> None:
        self._host, ranks = host, host.expert.size
        held, pieces = experts // ranks, 1 + host.overlaps_experts
        each = -(-held // pieces)
        self._shape, self._halves_tokens = (pieces, ranks, each), held < pieces
        self.pieces = [slice(start, min(start + each, held)) for start in range(0, held, each)]
        """Of this rank's experts."""
        self.pieces *= 1 + self._halves_tokens
        self.slots = pieces * ranks * each
        numbers = torch.arange(self.slots, device=host.device)
        self._slot = numbers.view(self._shape).transpose(0, 1).flatten(1)[:, :held].flatten()
        self._by_expert = numbers[: ranks * each].view(ranks, each).T.flatten()

    def slots_of(self, chosen: Tensor) -> Tensor:
        """Numbers in the place of the experts', which sort the rows by piece, then by rank, then by expert."""
        if len(self.pieces) == 1:
            return chosen
        slots = self._slot[chosen]
        if self._halves_tokens:
            slots[len(slots) // 2 :] += self._host.expert.size
        return slots

    def __call__(
        self, counts: Tensor, permute: Callable[[], Tensor], experts: Sequence[Experts], meanwhile: Callable[[], None]
    ) -> Tensor:  # fmt: skip
        """The results of the rows that `permute` makes, of which each slot has `counts`."""
        group, impl = self._host.expert, self._host.impl
        leaving = counts.view(self._shape).transpose(0, 1).contiguous()
        arriving = torch.empty_like(leaving)
        torch.distributed.all_to_all_single(arriving, leaving, group=group.handle)
        # An all-to-all takes its sizes from the host. The GPU permutes the rows while the host waits for them.
        sizes = _HostCopy(torch.stack([leaving, arriving]).sum(-1).mT)
        ends, arriving = arriving.sum(0).cumsum(-1, dtype=torch.int32), arriving.transpose(0, 1).flatten(1)
        rows = permute()
        exchange = Exchange(group.handle, *sizes.wait().tolist())
        link, links = exchange.send(rows), []
        del rows
        meanwhile()

        def reordered(rows: Tensor, piece: int, inverse: bool) -> Tensor:
            if self._shape[-1] == 1:
                return rows
            return moe_reorder_chunks(rows, arriving[piece], self._by_expert, inverse=inverse, impl=impl)

        for piece, (run, own) in enumerate(zip(experts, self.pieces, strict=True)):
            offsets = ends[piece, : own.stop - own.start]
            results = run(reordered(exchange.receive(piece, link), piece, False), offsets)
            links.append(exchange.send_back(piece, reordered(results, piece, True)))
        return exchange.receive_back(links)


class _HostCopy:
    """Waiting for it does not wait for what was queued after it."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def wait(self) -> Tensor:
        if self._copied:
            self._copied.synchronize()
        return self._values
