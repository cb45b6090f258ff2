"""Times one op at one shape for several contenders.

Every file in ops/ has a `cases()` that yields `Case`s. It must not touch the GPU or import a peer: only the
contenders' builders do, each case in a process of its own.
"""

import gc
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench

OURS = "primus"
# Megatron and PEFT import it if they find it, which fails where only its Python wheel is installed.
sys.modules.setdefault("transformer_engine", None)


@dataclass(frozen=True)
class Case:
    """`contenders` maps a name to a builder that returns `(function, inputs)`; ours comes first.

    The backward is timed if an output of `function(*inputs)` requires a gradient. Builders start from the
    same seed, and each peer's first output is compared with ours when their shapes agree. The floor comes
    from the bytes that must move, or the matrix FLOPs that must be done, in the (forward, backward).
    """

    op: str
    size: str  # "target", "small" or "awkward"
    shape: str
    contenders: dict[str, Callable[[], tuple[Callable[..., Any], Sequence[Any]]]]
    bytes: tuple[float, float] = (0, 0)
    flops: tuple[float, float] = (0, 0)


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, std: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape, device="cuda", dtype=dtype) * std).requires_grad_()


def time_call(call: Callable[[], Any]) -> tuple[float, float]:
    """Return milliseconds for one call: the median on the device from a cold cache, and the mean in a loop.

    For the first, the device is held back until the host has queued the whole call, as it is in a training
    step that keeps the GPU busy. The second includes the host's overhead wherever that is the longer.
    """

    def loop(count: int) -> tuple[float, float]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        queued = time.perf_counter()
        torch.cuda.synchronize()
        return (queued - start) / count, (time.perf_counter() - start) / count

    repeats = min(max(int(0.03 / loop(2)[1]), 5), 30)
    host, looped = loop(repeats)
    cache = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        torch.cuda._sleep(int(min(2 * host + 2e-4, 3e-3) * 2e9))  # in cycles of a clock of at most 2 GHz
        cache.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events), looped * 1e3


def ceilings() -> dict[str, Any]:
    """The card, its copy rate (bytes read plus bytes written) and its bf16 matmul rate, both per second."""
    source, a, b = randn(2**29).detach(), randn(8192, 8192).detach(), randn(8192, 8192).detach()
    copy = torch.empty_like(source)
    return {
        "card": torch.cuda.get_device_name(),
        "copy_rate": 2 * source.nbytes / time_call(lambda: copy.copy_(source))[0] * 1e3,
        "matmul_rate": 2 * 8192**3 / time_call(lambda: a @ b)[0] * 1e3,
    }


def _prepare(build: Callable[[], Any]) -> tuple[dict[str, Callable[[], Any]], torch.Tensor | None]:
    """Build a contender and run it once. Return its timed calls and its first output."""
    torch.manual_seed(0)
    function, inputs = build()

    def forward() -> list[torch.Tensor]:
        result = function(*inputs)
        return [x for x in (result if isinstance(result, tuple | list) else [result]) if torch.is_tensor(x)]

    outputs = forward()
    first = outputs[0].detach().clone() if outputs else None
    upstream = [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in outputs if y.requires_grad]
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    del outputs

    def both() -> Any:
        return torch.autograd.grad([y for y in forward() if y.requires_grad], leaves, upstream)

    if not upstream:
        return {"forward": forward}, first
    both()
    return {"forward": forward, "both": both}, first


def _measure(case: Case) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {}
    ours = None
    for name, build in case.contenders.items():
        result = results[name] = {}
        try:
            calls, first = _prepare(build)
            if first is not None and name == OURS:
                ours = first.float()
            elif first is not None and ours is not None and first.shape == ours.shape:
                result["difference"] = ((first.float() - ours).norm() / ours.norm()).item()
            del first
            for phase, call in calls.items():
                torch.cuda.reset_peak_memory_stats()
                held = torch.cuda.memory_allocated()
                call()
                result["extra_gib"] = (torch.cuda.max_memory_allocated() - held) / 2**30
                result[f"{phase}_ms"], result[f"{phase}_loop_ms"] = time_call(call)
            del calls, call
        except Exception as error:  # noqa: BLE001 (a peer that is missing or refuses to run is a result)
            if name == OURS:
                traceback.print_exc()
            result["error"] = f"{type(error).__name__}: {str(error).strip()[:300]}"
    return results


def _tune_with(bench: Callable[..., Any]) -> None:
    """Have the peers' kernels tune themselves afresh, timing each of their settings with `bench`."""
    Autotuner.do_bench = staticmethod(bench)
    Autotuner.check_disk_cache = lambda self, key, settings, tune: tune()
    for each in gc.get_objects():
        if issubclass(type(each), Autotuner):
            each.cache.clear()


def _only_compile(call: Callable[[], Any], quantiles: Sequence[float]) -> list[float]:
    call()
    return [0.0] * len(quantiles)


def _worker(case: Case, parent: Any) -> None:
    torch.set_num_threads(1)
    _tune_with(_only_compile)  # other cases share the card for now
    for name, build in case.contenders.items():
        try:
            _prepare(build)
        except Exception as error:  # noqa: BLE001 (tried again, and recorded, when it has the card to itself)
            print(f"{case.op}, {case.size}: {name} did not warm up: {type(error).__name__}", flush=True)
        torch.cuda.empty_cache()
    parent.send("warm")
    parent.recv()
    _tune_with(partial(do_bench, warmup=1, rep=5))
    results = _measure(case)
    torch.cuda.empty_cache()
    parent.send(results)


def _start(target: Callable[..., None], *args: Any) -> tuple[Any, Any]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(*args, theirs))
    process.start()
    theirs.close()
    return process, ours


def measure_ceilings() -> dict[str, Any]:
    """In a child, because a process that has used CUDA cannot fork workers."""
    process, pipe = _start(lambda parent: parent.send(ceilings()))
    result = pipe.recv()
    process.join()
    return result


def measure(cases: Sequence[Case], jobs: int):
    """Yield each case with its results. `jobs` cases compile side by side; then each has the card alone."""
    for first in range(0, len(cases), jobs):
        workers = [(case, *_start(_worker, case)) for case in cases[first : first + jobs]]
        for _, _, pipe in workers:
            pipe.poll(None)
        for case, process, pipe in workers:
            try:
                pipe.recv()
                pipe.send("go")
                results = pipe.recv()
            except (EOFError, BrokenPipeError):
                process.join()
                results = {OURS: {"error": f"the process died with code {process.exitcode}"}}
            yield case, results
        for _, process, _ in workers:
            process.join()
