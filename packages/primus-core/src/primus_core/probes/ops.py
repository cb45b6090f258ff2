"""The operations that are timed. Each returns samples of the seconds that one call takes."""

import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

_SAMPLES = 9


def gemm(device: torch.device, m: int, n: int, k: int, dtype: str, layout: str = "nt") -> list[float]:
    """`layout` says which operands are stored transposed, as they are in a linear layer's three matmuls."""
    a = _random(device, dtype, m, k) if layout[0] == "n" else _random(device, dtype, k, m).T
    b = _random(device, dtype, k, n) if layout[1] == "n" else _random(device, dtype, n, k).T
    out = a.new_empty(m, n)
    return _time(device, lambda: torch.mm(a, b, out=out))


def copy(device: torch.device, size: int) -> list[float]:
    source = _random(device, "float32", size // 4)
    target = torch.empty_like(source)
    return _time(device, lambda: target.copy_(source))


def attention(
    device: torch.device, shape: list[int], kv_heads: int, dtype: str, kernel: str, backward: bool
) -> list[float]:
    """Causal. `shape` is the queries': rows, heads, tokens and head width."""
    rows, heads, tokens, width = shape
    inputs = [
        _random(device, dtype, rows, tokens, count, width).transpose(1, 2).requires_grad_()
        for count in (heads, kv_heads, kv_heads)
    ]
    gradient = torch.randn_like(inputs[0])

    def call() -> None:
        q, k, v = inputs
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if backward:
            torch.autograd.grad(out, inputs, gradient)

    with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a kernel that does not fit raises too
        return _time(device, call)


def collective(device: torch.device, kind: str, size: int, group: list[int]) -> list[float]:
    """`size` is the bytes of the whole tensor. `group` is the number of ranks in each, and their stride."""
    members, stride = group
    own = _group(members, stride)
    whole = torch.zeros(max(size // 4 // members, 1) * members, device=device)
    part, other = whole.new_zeros(len(whole) // members), torch.empty_like(whole)
    calls: dict[str, Callable[[], object]] = {
        "all-reduce": lambda: dist.all_reduce(whole, group=own),
        "all-gather": lambda: dist.all_gather_into_tensor(whole, part, group=own),
        "reduce-scatter": lambda: dist.reduce_scatter_tensor(part, whole, group=own),
        "all-to-all": lambda: dist.all_to_all_single(other, whole, group=own),
    }
    return _time(device, calls[kind], together=True)


def send(device: torch.device, size: int, group: list[int]) -> list[float]:
    """With the quicker of a rank's two neighbours in a ring, so that a slow node does not taint its peers."""
    members, stride = group
    rank, tensor = dist.get_rank(), torch.zeros(size // 4, device=device)
    place, links = rank // stride % members, []
    pairs = [(first, (first + 1) % members) for first in range(members if members > 2 else 1)]
    # Even pairs and then odd ones, so that pairs run side by side and nobody waits in a circle.
    for first, second in pairs[::2] + pairs[1::2]:
        if place in (first, second):
            peer = rank + (first + second - 2 * place) * stride
            steps = (dist.send, dist.recv) if place == first else (dist.recv, dist.send)

            def there_and_back(peer: int = peer, steps: tuple[Any, ...] = steps) -> None:
                for step in steps:
                    step(tensor, peer)

            links.append([each / 2 for each in _time(device, there_and_back, together=True)])
    return min(links, key=min)


@cache
def _group(members: int, stride: int) -> Any:
    firsts = [rank for rank in range(dist.get_world_size()) if rank // stride % members == 0]
    groups = [list(range(first, first + members * stride, stride)) for first in firsts]
    return dist.new_subgroups_by_enumeration(groups)[0]  # type: ignore[no-untyped-call]


def _random(device: torch.device, dtype: str, *shape: int) -> torch.Tensor:
    # Zeros draw less power, and would run at higher clocks than training does.
    return torch.randn(shape, device=device, dtype=getattr(torch, dtype))


def _time(device: torch.device, call: Callable[[], object], *, together: bool = False) -> list[float]:
    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    sample(2)
    calls = 1
    if device.type == "cuda":
        # Enough to hide the wait for the device. Ranks that work together must make the same number.
        calls = 5 if together else min(max(int(0.005 / sample(2)), 1), 200)
    return [sample(calls) for _ in range(_SAMPLES)]
