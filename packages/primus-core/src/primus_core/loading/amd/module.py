"""One module of a file, while its keys are turned into ours."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from primus_core.cluster.launcher import sized
from primus_core.config.experiment import Experiment
from primus_core.config.native import NativeKey, convert
from primus_core.config.verdicts import Status, Verdict
from primus_core.loading.assemble import assemble
from primus_core.settings.setting import Layer, Raw, Setting

TRAINER_PRESET = "trainer preset"
OUR_FP8 = "FP8 has one recipe here: scales from the present step, E5M2 gradients, and routed experts in bf16"
# AMD's launcher assumes this when GPUS_PER_NODE is not set.
_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Framework:
    """How to read the overrides of one framework. In a table, keys are patterns with spaces between them."""

    backend: str
    defaults: dict[str, str]
    """The trainer preset's values that differ from ours."""
    renamed: dict[str, str]
    """Keys that mean what one of ours does. Listed here, so that a file loads without its engine too."""
    idle: dict[str, str]
    """For each reason, the keys that cannot change a result."""
    lacking: dict[str, str]
    """For each reason, the keys that are refused unless they are off."""
    rules: Callable[["AmdModule"], None]
    """Judges the keys whose meaning depends on their value or on other keys."""
    tuning_defaults: dict[str, str] = field(default_factory=dict)
    """Those of the trainer preset for fine-tuning."""


class AmdModule:
    """Every key in `given` gets a verdict. What it sets goes into the layer that it came from."""

    def __init__(self, backend: str, command: str | None) -> None:
        self.backend, self._command = backend, command
        self.given: Layer = {}
        self.files: list[Layer] = []
        self.flags: list[Layer] = []
        self.verdicts: dict[str, Verdict] = {}
        self.notes: list[str] = []
        self._homes: dict[str, Layer] = {}

    def add(self, key: str, setting: Setting, home: Layer) -> None:
        # In these files a path is relative to the working folder.
        self.given[key] = replace(setting, folder=Path.cwd(), spelling=key)
        self._homes[key] = home

    def experiment(self) -> Experiment:
        """The experiment that the verdicts so far and the command line give."""
        return assemble([dict(layer) for layer in self.files], self.flags, self._command)

    def pending(self, patterns: str = "*") -> list[str]:
        names = patterns.split()
        globs = [each for each in names if "*" in each or "?" in each]  # each costs a compiled expression
        unjudged = (key for key in self.given if key not in self.verdicts)
        return [key for key in unjudged if key in names or any(fnmatchcase(key, each) for each in globs)]

    def raw(self, key: str) -> Raw:
        return self.given[key].value if key in self.given else None

    def read(self, key: str, kind: Literal["bool", "int", "float", "text"], default: Any = None) -> Any:
        return default if self.raw(key) is None else convert(NativeKey(key, kind), self.given[key])

    def words(self, key: str) -> list[str]:
        value = self.raw(key)
        return [str(each) for each in value] if isinstance(value, list) else str(value).split()

    def on(self, key: str) -> bool:
        return bool(self.read(key, "bool"))

    def typed(self, key: str) -> bool:
        """Whether the command line gave this key, theirs or ours."""
        theirs = key in self.given and self.given[key].where == "command line"
        return theirs or any(key in layer for layer in self.flags)

    def has_own_data(self) -> bool:
        """Whether our own keys name the data, in place of the file's."""
        own = (self.files[-1], *self.flags)
        named = (
            each for layer in own for key, each in layer.items() if key in ("data.files", "data.dataset")
        )
        return any(each.value and each.spelling not in self.given for each in named)

    def values_of(self, key: str) -> dict[str, Any]:
        return {target: self._homes[key][target].value for target in self.verdicts[key].sets}

    def copy(self, key: str, target: str) -> None:
        """Carry a value over as it is. `null` leaves our default."""
        if key in self.given:
            values = {} if self.raw(key) is None else {target: self.raw(key)}
            self.set(key, values, status="applied")

    def to_engine(self, patterns: str) -> None:
        for key in self.pending(patterns):
            self.copy(key, f"{self.backend}.{key}")

    def set(self, key: str, values: dict[str, Any], why: str = "", status: Status = "translated") -> None:
        for target, value in values.items():
            self._homes[key][target] = replace(self.given[key], value=value)
        self.verdicts[key] = Verdict(self.given[key], status, why, tuple(values))

    def differs(self, key: str, values: dict[str, Any], how: str) -> None:
        """Take our nearest equal, and say at every start how it differs."""
        self.set(key, values, how)
        self.notes.append(f"{key}: {how}")

    def judge(self, patterns: str, status: Status, why: str = "") -> None:
        for key in self.pending(patterns):
            self.set(key, {}, why, status)

    def agree(self, patterns: str) -> None:
        """These ask for what happens anyway, or went into another key's value."""
        self.judge(patterns, "applied")

    def idle(self, patterns: str, why: str) -> None:
        self.judge(patterns, "no effect", why)

    def refuse(self, key: str, why: str) -> None:
        self.set(key, {}, why, "refused")

    def refuse_missing(self, key: str, why: str) -> None:
        if key not in self.given:
            self.add(key, replace(self.given["framework"], value=None), {})
        self.refuse(key, why)

    def require(self, patterns: str, allowed: str, why: str) -> None:
        """Refuse these keys unless they are null, empty or one of the `allowed` words."""
        for key in self.pending(patterns):
            if self.raw(key) and str(self.raw(key)).lower() not in allowed.split():
                self.refuse(key, why)
        self.agree(patterns)

    def split_over(self, key: str, ranks: int) -> None:
        """Each copy of the model is split over so many data-parallel ranks."""
        self.set(key, {"parallel.shard_ranks": ranks} if ranks > 1 else {"parallel.shard": "none"})

    def size(self, key: str, assumed: int | None = None) -> tuple[int, int]:
        """The nodes, and the ranks on each, for a `key` that counts rows on each rank."""
        launch = sized(self.experiment()).launch
        each = launch.processes or assumed or _GPUS_PER_NODE
        if not launch.processes:
            self.notes.append(
                f"{key}: the global batch is that of {each} GPUs on each node. "
                "GPUS_PER_NODE or launch.processes gives another number."
            )
        return launch.nodes, each
