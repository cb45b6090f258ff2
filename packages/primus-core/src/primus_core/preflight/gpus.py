"""The GPUs, as NVML or AMD SMI sees them."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from primus_core.errors import PrimusError
from primus_core.plan import Machine
from primus_core.preflight.check import GIB, Check, gib, judged


@dataclass(frozen=True)
class Gpu:
    name: str
    used: int
    """Bytes that are taken already."""
    processes: int
    numa_node: int | None
    driver: str


def list_gpus(machine: Machine) -> list[Gpu]:
    """Those that this job may use."""
    if machine.vendor is None:
        return []
    return _nvidia() if machine.vendor == "nvidia" else _amd()


def check_count(machine: Machine, wanted: int | None, device: str) -> Check:
    if not machine.gpus:
        remedy = "Training will use the CPU. Look at the driver and the container's device flags."
        return judged("gpus", "none in use", remedy, warn=device != "cpu")
    return judged(
        "gpus",
        f"{machine.gpus} x {machine.name}, {gib(machine.memory)} each",
        f"launch.processes asks for {wanted}. Look for a card that has dropped out, or one that is hidden.",
        fail=(wanted or 0) > machine.gpus,
    )


def check_gpus(gpus: list[Gpu], numa_nodes: int) -> Iterator[Check]:
    models = Counter(gpu.name for gpu in gpus)
    yield judged(
        "gpu models",
        ", ".join(f"{count} x {name}" for name, count in models.items()),
        "Every step waits for the slowest card. Show the job only one model.",
        warn=len(models) > 1,
    )
    # A container cannot list the processes of others, but it sees their memory.
    busy = [
        f"GPU {index} has {gpu.processes} other process(es) and {gib(gpu.used)} taken"
        for index, gpu in enumerate(gpus)
        if gpu.processes or gpu.used > GIB
    ]
    yield judged(
        "gpus idle", "; ".join(busy) or "no other process", "Stop them, or use other GPUs.", warn=bool(busy)
    )
    places = Counter(gpu.numa_node for gpu in gpus)
    if None in places:
        yield Check("numa", "pass", "this machine does not say where its GPUs are attached")
        return
    # Nodes without a GPU are common, as with several to a socket. All on one of many is not.
    counts = sorted(places.values(), reverse=True) + [0] * (len(places) == 1 < numa_nodes and len(gpus) > 4)
    yield judged(
        "numa",
        f"GPUs by NUMA node: {' + '.join(map(str, counts))}",
        "The crowded node's memory and PCIe links will be the bottleneck. Check the slots and the BIOS.",
        warn=counts[0] - counts[-1] > 1,
    )


def count_numa_nodes() -> int:
    return len(list(Path("/sys/devices/system/node").glob("node[0-9]*")))


def _nvidia() -> list[Gpu]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        return [
            Gpu(
                nvml.nvmlDeviceGetName(handle),
                nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2).used,
                sum(each.pid != os.getpid() for each in nvml.nvmlDeviceGetComputeRunningProcesses(handle)),
                _numa_node(nvml.nvmlDeviceGetPciInfo(handle).busId[-12:]),
                nvml.nvmlSystemGetDriverVersion(),
            )
            for index, handle in enumerate(handles)
            if _visible(index, nvml.nvmlDeviceGetUUID(handle), "CUDA_VISIBLE_DEVICES")
        ]
    except nvml.NVMLError as error:
        raise PrimusError(f"NVML: {error}") from error


def _amd() -> list[Gpu]:
    try:
        smi = import_module("amdsmi")
    except (ImportError, OSError) as error:
        raise PrimusError(f"ROCm's amdsmi package cannot be imported: {error}") from error
    try:
        smi.amdsmi_init()
        return [
            Gpu(
                smi.amdsmi_get_gpu_asic_info(handle)["market_name"],
                smi.amdsmi_get_gpu_memory_usage(handle, smi.AmdSmiMemoryType.VRAM),
                len(smi.amdsmi_get_gpu_process_list(handle)),
                _numa_node(smi.amdsmi_get_gpu_device_bdf(handle)),
                smi.amdsmi_get_gpu_driver_info(handle)["driver_version"],
            )
            for index, handle in enumerate(smi.amdsmi_get_processor_handles())
            if _visible(index, "", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
        ]
    except smi.AmdSmiException as error:
        raise PrimusError(f"AMD SMI: {error}") from error


def _visible(index: int, uuid: str, *variables: str) -> bool:
    """The management libraries list every card, whatever these variables hide."""
    chosen = next((os.environ[name].split(",") for name in variables if name in os.environ), None)
    return chosen is None or any(each == str(index) or (each and uuid.startswith(each)) for each in chosen)


def _numa_node(address: str) -> int | None:
    path = Path("/sys/bus/pci/devices", address.lower(), "numa_node")
    node = int(path.read_text()) if path.exists() else -1
    return node if node >= 0 else None
