"""What goes into planning a run, and the plain data that comes out."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from primus_core.checkpoint.identity import Identity
from primus_core.checkpoint.scores import Scores
from primus_core.checkpoint.store import Checkpoint
from primus_core.config.experiment import Experiment
from primus_core.config.layout import Layout
from primus_core.data.cursor import START, Cursor
from primus_core.data.token_files import Tokens
from primus_core.settings.section import Section


@dataclass(frozen=True)
class Machine:
    device: Literal["cpu", "gpu"]
    vendor: Literal["nvidia", "amd"] | None = None
    name: str = "CPU"
    gpus: int = 0
    memory: int = 0
    """Bytes on each GPU."""

    @property
    def is_gfx942(self) -> bool:
        """AMD's MI300 series, which has only the FNUZ formats of FP8. Other GPUs have only OCP's."""
        return any(card in self.name for card in ("MI300", "MI308", "MI325"))


@dataclass(frozen=True)
class Request:
    """An experiment together with the place where it will run."""

    experiment: Experiment
    machine: Machine
    layout: Layout
    output: Path
    resume: Checkpoint | None = None
    unselected: frozenset[str] = frozenset()
    """The patches that `PRIMUS_PATCHES` leaves out."""

    @property
    def precision(self) -> str:
        asked = self.experiment.train.precision
        return asked if asked != "auto" else "bf16" if self.machine.device == "gpu" else "fp32"

    @property
    def bf16_gradients(self) -> bool:
        return self.experiment.optimizer.gradient_dtype == "bf16" and self.precision != "fp32"

    @property
    def checkpoints(self) -> Path:
        return self.output / "checkpoints"


@dataclass(frozen=True)
class Translation:
    """An experiment in an engine's own terms."""

    native: dict[str, Any]
    start: Literal["torchrun", "host"] = "torchrun"
    """One process for each rank, or one for each host."""
    env: dict[str, str] = field(default_factory=dict)
    """Defaults: the user's environment and the file's `env` win."""
    forced_env: dict[str, str] = field(default_factory=dict)
    """Values that a setting dictates. Say in `notes` which of the user's they replace."""
    notes: tuple[str, ...] = ()
    """What the user should know, such as a setting that has no effect here."""


@dataclass(frozen=True)
class PlannedPhase:
    number: int
    last: int
    """The number of the phase in which the run ends."""
    total_steps: int
    total_tokens: int


class Plan(Section):
    """Everything that a worker is told. `--dry-run` prints it."""

    backend: str
    output: Path
    start: Literal["torchrun", "host"]
    machine: Machine
    layout: Layout
    precision: str
    resume: Checkpoint | None
    cursor: Cursor = START
    """Where the data stands before the first step."""
    tokens: int = 0
    """Trained on before the first step."""
    phase: PlannedPhase | None = None
    """In a run with `phases`, `experiment` has the settings of this one, and ends with it."""
    grad_norms: tuple[float, ...] = ()
    """Of the last steps before the first."""
    identity: Identity = Identity()
    scores: Scores = Scores()
    train_tokens: tuple[Tokens, ...]
    eval_tokens: tuple[Tokens, ...]
    eos_token: int | None
    patches: dict[str, str | None]
    """For each patch, why it is skipped, or None when it is applied."""
    env: dict[str, str]
    """Secrets are masked here. Their values reach the workers through the environment alone."""
    native: dict[str, Any]
    experiment: dict[str, Any]
    notes: tuple[str, ...]

    @property
    def total_steps(self) -> int:
        return self.phase.total_steps if self.phase else int(self.experiment["train"]["steps"])

    @property
    def only_rank(self) -> int | None:
        rank: int | None = self.experiment["launch"].get("only_rank")
        return rank
