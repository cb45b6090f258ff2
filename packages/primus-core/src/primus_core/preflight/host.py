"""Memory, shared memory, locked memory and scratch space."""

import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from primus_core.launch.environment import RDMA_DEVICES
from primus_core.preflight.check import GIB, Check, gib, judged

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> tuple[int, int]:
    """Bytes available and in all, within a container's limit."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    sizes = {name: int(size) * 1024 for name, size, *_ in map(str.split, lines)}
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    total = min([sizes["MemTotal:"], *(int(text) for text in texts if text.isdecimal())])
    return min(sizes["MemAvailable:"], total), total


def check_host(gpus: int, nodes: int) -> Iterator[Check]:
    available, total = host_memory()
    yield judged(
        "memory",
        f"{gib(available)} available of {gib(total)}",
        "Stop other jobs, or ask for more memory. A rank needs about 2 GiB, and more while it saves.",
        fail=available < GIB,
        warn=available < 4 * GIB * max(gpus, 1),
    )
    shared = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    yield judged(
        "/dev/shm",
        f"{gib(shared)} free",
        "NCCL and RCCL need 1 GiB here. Give the container --ipc=host or a larger --shm-size.",
        fail=gpus > 1 and shared < GIB // 4,
        warn=gpus > 0 and shared < GIB,
    )
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    limited, rdma = locked != resource.RLIM_INFINITY, any(RDMA_DEVICES.glob("*"))
    yield judged(
        "memlock",
        (gib(locked) if limited else "unlimited") + ("" if rdma else "; only RDMA needs it"),
        "RDMA pins memory. Set `ulimit -l unlimited`, or give the container --ulimit=memlock=-1.",
        fail=limited and rdma and nodes > 1 and locked < GIB,
        warn=limited and rdma and locked < total,
    )
    scratch = tempfile.gettempdir()
    free = shutil.disk_usage(scratch).free
    yield judged(
        "disk",
        f"{gib(free)} free in {scratch}",
        "Compilers write here. Make room, or point TMPDIR elsewhere.",
        fail=free < GIB // 10,
        warn=free < 2 * GIB,
    )
