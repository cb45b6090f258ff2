"""Cards and their networks as data: the built-in table, and the user's own files."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, ValidationError

from primus_core.errors import ConfigError, suggest
from primus_core.settings.problems import expected
from primus_core.settings.reader import read_file
from primus_core.settings.section import NonNegative, Positive, Section, Size

GIB = 2**30
_FORMAT_VERSION = 1
# Words of a card's name that give it other rates or less memory.
_VARIANTS = {"PCIE", "NVL", "MIG", "40GB", "LAPTOP", "TI", "D"}

Efficiency = Annotated[float, Field(gt=0, le=1)]


class Hardware(Section):
    """docs/projection.md says what each key means, and where the defaults come from."""

    card: str
    vendor: Literal["nvidia", "amd"] = "nvidia"
    memory_gib: Positive
    reserved_gib: NonNegative = 4
    bf16_tflops: Positive
    fp8_tflops: Positive | None = None
    memory_gb_s: Positive
    gpus_per_node: Size = 8
    link_gb_s: Positive
    network_gb_s: Positive = 50
    link_latency_us: NonNegative = 5
    network_latency_us: NonNegative = 15
    hopper_kernels: bool = False
    matmul_efficiency: Efficiency = 0.65
    attention_efficiency: Efficiency = 0.34
    recurrence_share: Efficiency = 0.2
    memory_efficiency: Efficiency = 0.875
    collective_efficiency: Efficiency = 0.8
    host_layer_ms: NonNegative = 2.5

    @property
    def usable_bytes(self) -> float:
        return (self.memory_gib - self.reserved_gib) * GIB


@cache
def _built_in() -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = yaml.safe_load(Path(__file__).with_name("hardware.yaml").read_text())
    return table


def hardware_for_card(name: str) -> Hardware | None:
    """By the name that the driver reports. A variant that the table lacks, such as a PCIe form, has no rating."""
    words = _words(name)
    for entry in _built_in().values():
        own = _words(entry["card"])
        if own <= words and own & _VARIANTS == words & _VARIANTS:
            return Hardware(**entry)
    return None


def _words(name: str) -> set[str]:
    """Whole words, so that an A1000 is no A100 and a GH200 no H200."""
    return set(re.findall(r"[A-Z0-9]+", name.upper()))


def load_hardware(name: str) -> Hardware:
    """`name` is a built-in one or a file."""
    if name.lower() in _built_in():
        return Hardware(**_built_in()[name.lower()])
    if name.endswith((".yaml", ".yml")) or Path(name).is_file():
        return _read(Path(name))
    raise ConfigError(f"--hardware: {_unknown(name, 'a YAML file or ')}")


def _unknown(name: str, other: str = "") -> str:
    return f"expected {other}one of {', '.join(_built_in())}; got {name!r}.{suggest(name, _built_in())}"


def _read(path: Path) -> Hardware:
    settings = read_file(path.absolute())
    version, base = settings.pop("version", None), settings.pop("base", None)
    if version is None:
        raise ConfigError(f"{path}: a hardware file needs `version: {_FORMAT_VERSION}`")
    if str(version.value) != str(_FORMAT_VERSION):
        raise version.error(f"this Primus reads hardware files of version {_FORMAT_VERSION}")
    if base and str(base.value).lower() not in _built_in():
        raise base.error(_unknown(str(base.value)))
    for key, setting in settings.items():
        if key not in Hardware.model_fields:
            raise setting.error(f"unknown key.{suggest(key, Hardware.model_fields)}")
    inherited = _built_in()[str(base.value).lower()] if base else {"card": path.stem}
    try:
        hardware = Hardware.model_validate(inherited | {key: each.value for key, each in settings.items()})
    except ValidationError as error:
        detail = error.errors()[0]
        key, problem = str(detail["loc"][0]), expected(detail)
        if key in settings:
            raise settings[key].error(problem) from None
        raise ConfigError(f"{path}: {key}: {problem}, or a `base` that gives one") from None
    if hardware.usable_bytes <= 0:
        raise ConfigError(f"{path}: reserved_gib ({hardware.reserved_gib:g}) leaves nothing of memory_gib")
    return hardware
