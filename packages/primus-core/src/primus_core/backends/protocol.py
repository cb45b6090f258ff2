"""What core asks of a backend."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from primus_core.checkpoint.store import Checkpoint
from primus_core.config.native import Alias, NativeKey
from primus_core.model.description import Model
from primus_core.patches.patch import Patch
from primus_core.plan import Request, Translation

if TYPE_CHECKING:
    from primus_core.model.weights import Weights
    from primus_core.worker.run import Run


class Backend(Protocol):
    """An object in the entry-point group `primus.backends`.

    Only `schema`, `train` and `export` may import the engine, so that checking a file stays quick. It may also
    have `traits`, an `EngineTraits`.
    """

    name: str
    packages: Sequence[str]
    """Distributions whose versions a run records: the backend first, then the engine, then any others."""
    aliases: Sequence[Alias]
    nested: bool
    """Whether the engine's own keys have sections, as in `training.steps`."""

    def schema(self) -> list[NativeKey]:
        """The engine's own keys, from its parser. Called in a process of its own, and cached by version."""

    def plan(self, request: Request) -> Translation:
        """Translate an experiment. Raises ConfigError for whatever the engine cannot do."""

    def patches(self) -> Sequence[Patch]: ...

    def train(self, run: "Run") -> None:
        """Run the engine's own training loop on this rank, and report through `run`."""

    def export(self, checkpoint: Checkpoint, model: Model) -> "Weights":
        """A checkpoint's tensors under Hugging Face's names, or a LoRA run's under those of `adapter_shapes`."""
