"""What a rank does alike on every PyTorch engine. Only such a backend imports this, and it brings torch."""

import os
import resource
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import FileStore
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load

from primus_core.checkpoint.checksums import checksums
from primus_core.errors import ConfigError
from primus_core.worker.layers import reference_settings
from primus_core.worker.run import Run

_CPU_MEMORY = 2**32


def require_device(run: Run) -> None:
    if run.plan.machine.device == "gpu" and not torch.cuda.is_available():
        raise ConfigError(
            f"this machine has a {run.plan.machine.name}, and torch {torch.__version__} cannot use it. "
            "Install the build of torch that matches the driver, or set launch.device to cpu."
        )


def score_reference(run: Run, reference_model: Callable[..., Any]) -> None:
    """Before the engine takes the device. `reference_model` is the `ReferenceModel` of `primus_kernels.layers`."""
    if not run.reference:
        return
    if gpu := run.plan.machine.device == "gpu":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    dtype = torch.float32 if run.plan.precision == "fp32" else torch.bfloat16
    # The weights are read again for each set of batches, whose residual streams fill a third of the memory.
    tokens = run.plan.layout.micro_batch_size * run.experiment.data.seq_length
    model = run.experiment.model
    stream = tokens * (2 * model.hidden_size + model.num_layers * model.per_layer_input_size) * dtype.itemsize
    at_once = max((run.plan.machine.memory or _CPU_MEMORY) // 3 // stream, 1)
    run.reference.find(
        run.batches_to_come(), reference_model(**reference_settings(run), dtype=dtype, device=device), at_once
    )
    if gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def rendezvous_store(run: Run, timeout: timedelta) -> FileStore | None:
    """On one machine, a file in the place of env://, whose store listens on every interface."""
    # A group that is given no time-out takes these, and not that of the world.
    vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    store = FileStore(str(run.rendezvous_file), run.plan.layout.world_size) if run.rendezvous_file else None
    if store:
        store.set_timeout(timeout)
    return store


def peak_memory(run: Run) -> int:
    """This rank's, in bytes."""
    if run.plan.machine.device == "gpu":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def on_any_rank(value: bool) -> bool:
    found = torch.tensor(int(value), device="cuda" if "nccl" in dist.get_backend() else "cpu")
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return bool(found)


def gather_checksums(path: Path, group: Any = None) -> dict[str, str]:
    """Each rank checksums the files that it wrote, while they are still in its node's page cache."""
    shares: list[Any] = [{}] * dist.get_world_size()
    dist.all_gather_object(shares, checksums(path, f"__{dist.get_rank()}_*"), group)
    return {name: checksum for share in shares for name, checksum in share.items()}


def tensor_reader(path: Path) -> Callable[[str], NDArray[Any]]:
    """Reads a distributed checkpoint by key, with no model, GPU or process group."""
    reader = FileSystemReader(path)
    with warnings.catch_warnings(
        action="ignore"
    ):  # Megatron's metadata imports Megatron, which warns of Apex
        metadata = reader.read_metadata()
    reader.read_metadata = lambda *args, **kwargs: metadata  # type: ignore[method-assign]

    @lru_cache(maxsize=4)  # a fused or stacked tensor is asked for once for each of its parts
    def read(key: str) -> NDArray[Any]:
        entry: Any = metadata.state_dict_metadata[key]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        with warnings.catch_warnings(action="ignore"):  # it notes that there is no process group
            load({key: tensor}, storage_reader=reader, no_dist=True)
        return tensor.view(torch.uint8).numpy().view(str(tensor.dtype).removeprefix("torch."))

    return read


class Profiler:
    """The experiment's `profile` section. It records allocations from when it is made."""

    def __init__(self, run: Run) -> None:
        self._run, self._settings = run, run.experiment.profile
        self._trace: torch.profiler.profile | None = None
        self._recording = self._settings.memory
        if self._recording:
            torch.cuda.memory._record_memory_history(stacks="python")

    def before_step(self, step: int) -> None:
        if step == self._settings.start_step:
            self._trace = torch.profiler.profile(record_shapes=True)
            self._trace.start()

    def after_step(self, step: int) -> None:
        if self._recording:
            torch.cuda.memory._dump_snapshot(self._file("memory", "pickle"))  # type: ignore[no-untyped-call]
            torch.cuda.memory._record_memory_history(None)
            self._recording = False
        if step + 1 == (self._settings.start_step or 0) + self._settings.steps:
            self.finish()

    def finish(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.stop()
            trace.export_chrome_trace(self._file("trace", "json.gz"))

    def _file(self, name: str, suffix: str) -> str:
        folder = self._run.plan.output / "profile"
        folder.mkdir(exist_ok=True)
        return str(folder / f"{name}-rank-{self._run.rank}.{suffix}")
