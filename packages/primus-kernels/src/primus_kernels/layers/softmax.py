"""Causal attention: our kernel for a window, sinks, a soft cap and what PyTorch's kernels refuse, and else those."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from primus_kernels import attention, has_hopper_attention
from primus_kernels.layers.context import HeadExchange, free_until_backward, head_shares
from primus_kernels.layers.host import Getter, Scope
from primus_kernels.layers.micro_batch import MicroBatch, Spans

_WIDEST_HEAD = 256  # of both variable-length kernels
# Fastest first, each with whether it takes given inputs.
_BACKENDS: dict[str, tuple[SDPBackend, Callable[[cuda.SDPAParams], bool]]] = {
    "cudnn": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
    "flash": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    "memory-efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
    "unfused": (SDPBackend.MATH, lambda inputs: True),
}
# From torch 2.12 on, GQA must be asked for. Before that there is no such argument.
_VARLEN_GQA: Any = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


class CoreAttention:
    """From [sequence, batch, heads, width] to [sequence, batch, heads * width]."""

    def __init__(
        self, scope: Scope, shape: tuple[int, int, int, int], scale: float, window: int | None = None,
        chunk: int | None = None, sinks: Getter | None = None, softcap: float | None = None,
    ) -> None:  # fmt: skip
        """`shape` is the query heads, the key heads, a key's width and a value's."""
        host = self._host = scope.host
        self._owner, self._scale, self._window, self._chunk, self._sinks = (
            scope.owner,
            scale,
            window,
            chunk,
            sinks,
        )
        self._softcap, self._needs_ours = softcap, bool(window or sinks or softcap)
        heads, kv_heads = (count // host.tensor.size for count in shape[:2])
        exchange = self._exchange = HeadExchange(host.context, heads)
        self._repeats_keys = kv_heads % host.context.size > 0
        heads, kv_heads = heads // exchange.ways, kv_heads // math.gcd(kv_heads, exchange.ways)
        self._own_heads = slice(exchange.share * heads, (exchange.share + 1) * heads)
        key_dim, value_dim = shape[2:]
        # The kernel is chosen now, on inputs of this form, so that a compiled layer changes no state.
        q, k, v = (
            torch.empty(128, 1, count, width, dtype=host.dtype, device=host.device)
            .requires_grad_()
            .permute(1, 2, 0, 3)
            for count, width in ((heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim))
        )
        self._backend: SDPBackend | None = None
        self._packed = self._choose_packed(q, k, v) if host.packed else "each"
        free = host.attention_backend == "auto" and not host.attention_dropout and host.impl != "reference"
        ours = self._needs_ours or (free and has_hopper_attention(q, v))
        alone = self._packed == "each" or (self._packed == "flash" and exchange.runs > 1)
        if alone and not (ours or host.core_attention):
            self._backend = self._choose(q, k, v)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, batch: MicroBatch) -> Tensor:
        theirs = self._host.core_attention
        run = partial(theirs, self._owner.training) if theirs else partial(self._run, batch)
        return self._host.checkpoint("core_attn", run, q, k, v)

    def _run(self, batch: MicroBatch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        attend = self.over_context if self._host.context.size > 1 else self._attend_row
        return attend(q, k, v, batch if batch.packed else None)

    def over_context(self, q: Tensor, k: Tensor, v: Tensor, packed: MicroBatch | None = None) -> Tensor:
        """Each context rank attends with some heads over the whole row, and gets its own tokens' result back."""
        exchange = self._exchange

        def spread(x: Tensor) -> Tensor:
            return exchange.to_heads_of_row(head_shares(x, exchange.ways))

        queries, keys, values = exchange.to_heads(head_shares(q, exchange.ways)), spread(k), spread(v)
        if exchange.runs == 1:
            output = self._attend_row(queries, keys, values, packed)
        else:
            halves = zip(queries.chunk(2), exchange.query_ranges(len(keys)), strict=True)
            output = torch.cat([self._attend_range(half, keys, values, packed, *at) for half, at in halves])
        if self._repeats_keys:  # what several ranks hold would grow with the row
            for whole, own in ((keys, k), (values, v)):
                free_until_backward(self._host, whole, partial(spread, own.detach()), output)
        return exchange.to_tokens(output)

    def _attend_row(self, q: Tensor, k: Tensor, v: Tensor, packed: MicroBatch | None) -> Tensor:
        if packed and self._packed != "each":
            return self._attend_packed(q, k, v, packed.spans(self._chunk))
        if packed:
            return self._attend_each(q, k, v, packed)
        if self._chunk and self._chunk < len(q):
            return self._attend_split(q, k, v, self._chunk)
        return self._attend(q, k, v)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # or each new set of lengths would compile
    def _attend_each(self, q: Tensor, k: Tensor, v: Tensor, batch: MicroBatch) -> Tensor:
        return self._attend_split(q, k, v, batch.spans(self._chunk).sizes)

    def _attend_split(self, q: Tensor, k: Tensor, v: Tensor, sizes: int | list[int]) -> Tensor:
        return torch.cat(list(map(self._attend, *(each.split(sizes) for each in (q, k, v)))))

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # as above
    def _attend_range(
        self, q: Tensor, k: Tensor, v: Tensor, packed: MicroBatch | None, start: int, stop: int
    ) -> Tensor:
        """For the queries in a range of the row. Only their first sample or chunk can have earlier keys."""
        spans = packed.spans(self._chunk) if packed else None
        starts = np.cumsum([0, *spans.sizes]) if spans else np.arange(0, len(k), self._chunk or len(k))
        later, beyond = np.searchsorted(starts, [start + 1, stop]).tolist()
        first, bounds = int(starts[later - 1]), [*map(int, starts[later:beyond]), stop]
        end, sizes = bounds[0], np.diff(bounds).tolist()
        early = self._attend(q[: end - start], k[first:end], v[first:end])
        if not sizes:
            return early
        late = q[end - start :], k[end:stop], v[end:stop]
        if not spans or self._packed == "each":
            return torch.cat([early, self._attend_split(*late, sizes)])
        offsets = spans.offsets[later : beyond + 1].clamp(max=stop) - end
        return torch.cat([early, self._attend_packed(*late, Spans(sizes, offsets, spans.longest))])

    def _kernel(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        sinks = self._sinks() if self._sinks else None
        sinks = sinks[self._own_heads] if sinks is not None and self._exchange.ways > 1 else sinks
        options |= {"scale": self._scale, "window": self._window, "softcap": self._softcap}
        return attention(q, k, v, sinks=sinks, impl=self._host.impl, **options)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The queries are the last of the keys' tokens."""
        if self._backend is None:
            return self._kernel(q, k, v, sequence_first=True).flatten(2)
        dropout = self._host.attention_dropout if self._owner.training else 0.0
        mask = None if len(q) == len(k) else causal_lower_right(len(q), len(k))
        q, k, v = (each.permute(1, 2, 0, 3) for each in (q, k, v))
        if self._backend == SDPBackend.EFFICIENT_ATTENTION:
            k, v = (each.repeat_interleave(q.size(1) // k.size(1), 1) for each in (k, v))
        with sdpa_kernel(self._backend), self._host.dropout_rng() if dropout else nullcontext():
            output = scaled_dot_product_attention(
                q,
                k,
                v,
                mask,
                dropout,
                is_causal=mask is None,
                scale=self._scale,
                enable_gqa=q.size(1) != k.size(1),
            )
        return output.permute(2, 0, 1, 3).flatten(2)

    def _attend_packed(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
        q, k, v = (each.squeeze(1) for each in (query, key, value))
        if self._packed == "flash":
            bounds = spans.offsets, spans.offsets, max(spans.sizes), max(spans.sizes)
            output: Any = varlen_attn(q, k, v, *bounds, scale=self._scale, window_size=(-1, 0), **_VARLEN_GQA)
        else:
            output = self._kernel(
                q[None], k[None], v[None], cu_seqlens=spans.offsets, max_seqlen=spans.longest
            )
        return output.reshape(len(query), 1, -1)

    def _choose_packed(self, q: Tensor, k: Tensor, v: Tensor) -> str:
        """PyTorch's variable-length flash kernel, ours, or one call for each sample."""
        host = self._host
        asked, plain = host.attention_backend, not self._needs_ours
        if (plain and (asked == "unfused" or q.size(3) > _WIDEST_HEAD)) or (
            not q.is_cuda and host.impl != "triton"
        ):
            return "each"
        if not (plain and q.is_cuda):
            return "kernel"
        takes = cuda.can_use_flash_attention(
            cuda.SDPAParams(q, k, v, None, 0.0, True, q.size(1) != k.size(1))
        )
        # PyTorch's predates Hopper's matrix instructions, and takes at least half as long again as ours there.
        hopper = not torch.version.hip and torch.cuda.get_device_capability(q.device)[0] == 9
        ours = host.deterministic or host.compiled or (hopper and host.impl != "reference")
        if "flash" in host.sdpa_backends and (asked == "flash" or not ours) and takes and q.size(3) % 8 == 0:
            host.report("sdpa", "flash-varlen", f"attention_backend is {asked}, and the rows are packed")
            return "flash"
        if asked == "flash":
            raise self._no_kernel(q)
        return "kernel"

    def _choose(self, q: Tensor, k: Tensor, v: Tensor) -> SDPBackend:
        host = self._host
        asked, dropout = host.attention_backend, host.attention_dropout
        if not q.is_cuda:
            unfused = asked == "unfused" or dropout > 0 or q.size(3) != v.size(3)
            host.report(
                "sdpa", "unfused" if unfused else "cpu-flash", f"attention_backend is {asked}, on a CPU"
            )
            return SDPBackend.MATH if unfused else SDPBackend.FLASH_ATTENTION
        for name, (backend, takes) in _BACKENDS.items():
            # The memory-efficient kernel gets repeated keys, and cuDNN's has no causal mask for a short query.
            keys = (q, q) if backend == SDPBackend.EFFICIENT_ATTENTION else (k, v)
            split = name == "cudnn" and self._exchange.runs > 1
            inputs = cuda.SDPAParams(q, *keys, None, dropout, True, q.size(1) != keys[0].size(1))
            if name in host.sdpa_backends and not split and takes(inputs):
                host.report(
                    "sdpa", name, f"the fastest that attention_backend {asked} allows for these inputs"
                )
                return backend
        raise self._no_kernel(q)

    def _no_kernel(self, q: Tensor) -> Exception:
        return self._host.error(
            f"attention_backend {self._host.attention_backend} has no kernel for {q.dtype} with heads of width "
            f"{q.size(3)} on this GPU. Use auto."
        )
