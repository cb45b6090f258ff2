"""The workers' environment. The file's `env` wins over the user's shell, and that over these defaults."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from primus_core.cluster.launcher import master_is_local, tasks_with_one_gpu
from primus_core.cluster.machine import amd_cards
from primus_core.config.experiment import Experiment
from primus_core.files import cache_root
from primus_core.plan import Machine

RDMA_DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Default:
    name: str
    value: str
    when: str
    """Traits of the job, from `traits`, that must all hold."""
    reason: str


DEFAULTS = (
    Default("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1", "", "loading a checkpoint then runs no code from it"),
    Default("GLOO_SOCKET_IFNAME", "lo", "one-machine", "ranks on one machine need not listen to the network"),
    Default("NCCL_SOCKET_IFNAME", "lo", "one-machine", "ranks on one machine need not listen to the network"),
    Default("OMP_WAIT_POLICY", "PASSIVE", "cpu", "threads that spin crawl on a busy machine"),
    Default("NCCL_DEBUG", "WARN", "gpu cluster", "a network failure is otherwise only `system error`"),
    Default("HSA_NO_SCRATCH_RECLAIM", "1", "amd", "RCCL stalls when scratch memory is reclaimed"),
    Default("HSA_ENABLE_SDMA", "1", "amd", "copies use the DMA engines and leave the compute units free"),
    Default("TORCH_NCCL_HIGH_PRIORITY", "1", "amd", "collectives start while compute kernels are queued"),
    Default("HIP_FORCE_DEV_KERNARG", "1", "MI300", "kernels start sooner with their arguments on the GPU"),
    Default("TRITON_CACHE_DIR", "{cache}/triton/{node}", "gpu cluster", "nodes race on a shared home folder"),
    # As AMD's own launcher sets them.
    Default("RCCL_AINIC_ROCE", "1", "ainic", "RCCL's own transport for the card, from ROCm 7.2.1"),
    Default("NCCL_NET_PLUGIN", "none", "ainic", "another plugin in the image would replace that transport"),
    Default("NCCL_NET_PLUGIN", "librccl-anp.so", "ainic anp-plugin", "the same transport, for an older RCCL"),
    Default("NCCL_IB_TC", "104", "ainic", "the traffic class of data, which the switches must keep lossless"),
    Default("NCCL_IB_FIFO_TC", "192", "ainic", "the traffic class of control messages"),
    Default("NCCL_IB_SL", "0", "ainic", "the traffic class alone sets the priority"),
    Default("NCCL_IB_ROCE_VERSION_NUM", "2", "ainic", "the card speaks RoCE v2"),
    Default("NCCL_IB_QPS_PER_CONNECTION", "1", "ainic", "one queue pair for each connection"),
    Default("NCCL_MAX_P2P_CHANNELS", "56", "ainic", "bounds the queue pairs of an all-to-all"),
    Default("NCCL_DMABUF_ENABLE", "0", "ainic", "GPU memory is registered through the peer-memory driver"),
    Default("NET_OPTIONAL_RECV_COMPLETION", "1", "ainic", "low-latency protocols poll the data themselves"),
    Default("RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", "0", "ainic", "no flush buffer in GPU memory"),
    Default("NCCL_IB_GID_INDEX", "1", "ainic", "the card's RoCE v2 address is its second"),
    Default("NCCL_IB_USE_INLINE", "1", "ainic", "small control messages travel inside the work request"),
    Default("NCCL_GDR_FLUSH_DISABLE", "1", "ainic", "drops the read that follows each receive"),
    Default("NCCL_IGNORE_CPU_AFFINITY", "1", "ainic", "proxy threads run on the cores next to their card"),
    Default("PYTORCH_TUNABLEOP_ENABLED", "1", "tuning", "times hipBLASLt's kernels once for each GEMM shape"),
    Default(
        "PYTORCH_TUNABLEOP_FILENAME", "{cache}/gemm-{node}-%d.csv", "tuning", "later runs reuse the choices"
    ),
    Default("NCCL_ALGO", "Ring", "gpu deterministic", "a fixed order of summation"),
    Default("CUBLAS_WORKSPACE_CONFIG", ":4096:8", "gpu deterministic", "cuBLAS needs a fixed workspace"),
    Default("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0", "gpu deterministic", "no atomics in Transformer Engine"),
    Default("ROCBLAS_DEFAULT_ATOMICS_MODE", "0", "gpu deterministic", "no atomics in rocBLAS"),
)


def traits(experiment: Experiment, machine: Machine) -> set[str]:
    amd, deterministic = machine.vendor == "amd", experiment.train.deterministic
    cluster = experiment.launch.nodes > 1 and not master_is_local()
    given = os.environ | experiment.env
    tuning = given.get("PRIMUS_HIPBLASLT_TUNING") == "1"
    ainic = given.get("USING_AINIC") == "1" or any(RDMA_DEVICES.glob("ionic*"))
    found = {
        machine.device: True,
        "cluster" if cluster else "one-machine": True,
        "amd": amd,
        "MI300": machine.is_gfx942,
        "ainic": amd and cluster and ainic,
        "anp-plugin": given.get("RCCL_AINIC_ROCE") == "0",
        "tuning": amd and tuning and not deterministic,
        "deterministic": deterministic,
    }
    return {name for name, holds in found.items() if holds}


def worker_environment(
    experiment: Experiment, machine: Machine, processes: int, engine_defaults: dict[str, str]
) -> dict[str, str]:
    """The variables that a run sets or relies on. `processes` counts those on one node."""
    # Ranks that each start a thread for every core slow one another down.
    defaults = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // processes, 1))}
    job = traits(experiment, machine)
    # Tasks that each see one GPU all call it device 0.
    node = platform.node() + (f"-{os.environ['SLURM_LOCALID']}" if tasks_with_one_gpu() else "")
    for each in DEFAULTS:
        if job.issuperset(each.when.split()):
            defaults[each.name] = each.value.format(cache=cache_root(), node=node)
    defaults |= engine_defaults
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if machine.device == "cpu" else {}
    cards = [card["index"] for card in amd_cards()] if machine.vendor == "amd" else []
    if cards != list(range(len(cards))):  # integrated graphics come before a card
        hidden = {"HIP_VISIBLE_DEVICES": ",".join(map(str, cards))}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | experiment.env | hidden
