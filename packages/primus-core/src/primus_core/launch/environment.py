"""The workers' environment. The file's `env` wins over the user's shell, and that over these defaults."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from primus_core.backend.plan import Request


@dataclass(frozen=True)
class Default:
    name: str
    value: str
    reason: str
    applies: Callable[[Request], bool]


def _one_node(request: Request) -> bool:
    return request.experiment.launch.nodes == 1


def _cpu(request: Request) -> bool:
    return request.machine.device == "cpu"


def _amd(request: Request) -> bool:
    return request.machine.vendor == "amd"


def _deterministic(request: Request) -> bool:
    return request.experiment.train.deterministic and request.machine.device == "gpu"


DEFAULTS = (
    Default("GLOO_SOCKET_IFNAME", "lo", "ranks on one machine need not listen to the network", _one_node),
    Default("NCCL_SOCKET_IFNAME", "lo", "ranks on one machine need not listen to the network", _one_node),
    Default("OMP_WAIT_POLICY", "PASSIVE", "threads that spin crawl on a busy machine", _cpu),
    Default("HSA_NO_SCRATCH_RECLAIM", "1", "RCCL stalls when scratch memory is reclaimed", _amd),
    Default("HSA_ENABLE_SDMA", "1", "copies use the DMA engines and leave the compute units free", _amd),
    Default("TORCH_NCCL_HIGH_PRIORITY", "1", "collectives start while compute kernels are queued", _amd),
    Default("NCCL_ALGO", "Ring", "a fixed order of summation", _deterministic),
    Default(
        "CUBLAS_WORKSPACE_CONFIG", ":4096:8", "cuBLAS repeats only with a fixed workspace", _deterministic
    ),
    Default("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0", "no atomics in Transformer Engine", _deterministic),
    Default("ROCBLAS_DEFAULT_ATOMICS_MODE", "0", "no atomics in rocBLAS", _deterministic),
)


def worker_environment(request: Request, engine_defaults: dict[str, str]) -> dict[str, str]:
    """The variables that a run sets or relies on."""
    processes = request.layout.world_size // request.experiment.launch.nodes
    # Ranks that each start a thread for every core slow one another down.
    defaults = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // processes, 1))}
    defaults |= {each.name: each.value for each in DEFAULTS if each.applies(request)} | engine_defaults
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if request.machine.device == "cpu" else {}
    return (
        {name: os.environ.get(name, value) for name, value in defaults.items()}
        | request.experiment.env
        | hidden
    )
