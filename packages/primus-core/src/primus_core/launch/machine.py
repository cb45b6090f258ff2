"""Finding the GPUs, without importing a framework."""

import ctypes
import os
from pathlib import Path

from primus_core.backend.plan import Machine
from primus_core.config.experiment import Experiment

_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_AMD_NAMES = {0x74A1: "AMD MI300X", 0x74A5: "AMD MI325X", 0x75A3: "AMD MI355X"}
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_CUDA_NO_DEVICE = (34, 100)  # a stub library, and a driver with no card


def find_machine(experiment: Experiment) -> Machine:
    if experiment.launch.device == "cpu":
        return Machine("cpu")
    # The file's `env` may choose the GPUs, and the driver reads that from this process.
    os.environ.update({name: experiment.env[name] for name in _VISIBLE if name in experiment.env})
    found = _nvidia(experiment) or _amd()
    if found is None and experiment.launch.device == "gpu":
        raise experiment.error("no NVIDIA or AMD GPU is visible on this machine", "launch.device")
    return found or Machine("cpu")


def _nvidia(experiment: Experiment) -> Machine | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if (status := driver.cuInit(0)) in _CUDA_NO_DEVICE:
        return None
    if status:
        problem = f"the NVIDIA driver failed to start (CUDA error {status}). Mend it, or set this to cpu."
        raise experiment.error(problem, "launch.device")
    gpus, memory, name = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
    driver.cuDeviceGetCount(ctypes.byref(gpus))
    driver.cuDeviceGetName(name, len(name), 0)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0)
    return Machine("gpu", "nvidia", name.value.decode(), gpus.value, memory.value) if gpus.value else None


def _amd() -> Machine | None:
    # A container sees every node of the host, and may read only its own.
    readable = [
        path for path in sorted(_AMD_NODES.glob("*/properties")) if _properties(path).get("simd_count")
    ]
    gpus = len(readable)
    for name in _VISIBLE:
        if name in os.environ:
            gpus = min(gpus, sum(each not in ("", "-1") for each in os.environ[name].split(",")))
    if not gpus:
        return None
    name = _AMD_NAMES.get(_properties(readable[0])["device_id"], "AMD GPU")
    banks = readable[0].parent.glob("mem_banks/*/properties")
    return Machine("gpu", "amd", name, gpus, sum(_properties(bank).get("size_in_bytes", 0) for bank in banks))


def _properties(path: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
    except PermissionError:
        return {}
