"""Finding the GPUs, without importing a framework."""

import ctypes
import os
from dataclasses import replace
from pathlib import Path

from primus_core.cluster.launcher import tasks_with_one_gpu
from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError
from primus_core.plan import Machine

VISIBLE = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_CHOOSING = (*VISIBLE, "HSA_OVERRIDE_GFX_VERSION")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# By PCI device id. The second of a pair is the card in a virtual machine.
_AMD_NAMES = {
    (0x74A0,): "AMD MI300A",
    (0x74A1, 0x74B5): "AMD MI300X",
    (0x74A9, 0x74BD): "AMD MI300X HF",
    (0x74A2,): "AMD MI308X",
    (0x74A5, 0x74B9): "AMD MI325X",
    (0x75A3,): "AMD MI355X",
}
# `gfx_target_version` of the graphics built into Ryzen processors, but for Strix Halo, which is made to compute.
_INTEGRATED = (90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110502, 110503)
_CUDA_NO_DEVICE = (34, 100)  # a stub library, and a driver with no card


def find_machine(experiment: Experiment) -> Machine:
    if experiment.launch.device == "cpu":
        return Machine("cpu")
    # The file's `env` may choose the GPUs, and the driver reads that from this process.
    os.environ.update({name: experiment.env[name] for name in _CHOOSING if name in experiment.env})
    try:
        found = visible_gpus()
    except ConfigError as error:
        raise experiment.error(f"{error}. Mend it, or set this to cpu.", "launch.device") from error
    if found is None and experiment.launch.device == "gpu":
        raise experiment.error("no NVIDIA or AMD GPU is visible on this machine", "launch.device")
    return replace(found, gpus=tasks_with_one_gpu() or found.gpus) if found else Machine("cpu")


def visible_gpus() -> Machine | None:
    return _nvidia() or _amd()


def amd_cards() -> list[dict[str, int]]:
    """The properties of each GPU to train on, with its `index` among those that the ROCm runtime lists."""
    # A container sees every node of the host, and may read only its own.
    nodes = sorted(_AMD_NODES.glob("*"), key=lambda path: int(path.name))
    cards = [
        found | {"node": int(node.name)}
        for node in nodes
        if (found := _properties(node / "properties")).get("simd_count")
    ]
    cards = [card | {"index": index} for index, card in enumerate(_chosen(cards, "ROCR_VISIBLE_DEVICES"))]
    cards = _chosen(
        cards, "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    )
    # With this variable, people do train on integrated graphics.
    anyway = "HSA_OVERRIDE_GFX_VERSION" in os.environ
    return [card for card in cards if anyway or card.get("gfx_target_version") not in _INTEGRATED]


def _chosen(cards: list[dict[str, int]], variable: str) -> list[dict[str, int]]:
    if variable not in os.environ:
        return cards
    named = {f"GPU-{card.get('unique_id', 0):016x}": card for card in cards}
    named |= {str(index): card for index, card in enumerate(cards)}
    return [named[each] for each in os.environ[variable].split(",") if each in named]


def _nvidia() -> Machine | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if (status := driver.cuInit(0)) in _CUDA_NO_DEVICE:
        return None
    if status:
        raise ConfigError(f"the NVIDIA driver failed to start (CUDA error {status})")
    gpus, memory, name = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
    driver.cuDeviceGetCount(ctypes.byref(gpus))
    driver.cuDeviceGetName(name, len(name), 0)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0)
    return Machine("gpu", "nvidia", name.value.decode(), gpus.value, memory.value) if gpus.value else None


def _amd() -> Machine | None:
    if not (cards := amd_cards()):
        return None
    name = next((name for ids, name in _AMD_NAMES.items() if cards[0]["device_id"] in ids), "AMD GPU")
    banks = _AMD_NODES.glob(f"{cards[0]['node']}/mem_banks/*/properties")
    memory = sum(_properties(bank).get("size_in_bytes", 0) for bank in banks)
    return Machine("gpu", "amd", name, len(cards), memory)


def _properties(path: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
    except PermissionError:
        return {}
