"""The backend object of a package that is laid out as ours are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from primus_core.backends.traits import EngineTraits
from primus_core.checkpoint.store import Checkpoint
from primus_core.config.native import Alias, NativeKey
from primus_core.model.description import Model
from primus_core.patches.patch import Patch
from primus_core.plan import Request, Translation


@dataclass
class LazyBackend:
    """Imports `schema`, `train` and `export` from `primus_<name>` when they are called, as they load the engine."""

    name: str
    packages: Sequence[str]
    aliases: Sequence[Alias]
    plan: Callable[[Request], Translation]
    patches: Callable[[], Sequence[Patch]]
    nested: bool = False
    traits: EngineTraits = EngineTraits()  # noqa: RUF009  (it is frozen)
    before_reading: Callable[[], object] = lambda: None
    """Runs before `schema` or `export` imports the engine. No patch is applied for those two."""

    def schema(self) -> list[NativeKey]:
        self.before_reading()
        return list(resolve_name(f"primus_{self.name}.config.schema:read_schema")())

    def train(self, run: Any) -> None:
        resolve_name(f"primus_{self.name}.train.pretrain:train")(run)

    def export(self, checkpoint: Checkpoint, model: Model) -> Any:
        self.before_reading()
        return resolve_name(f"primus_{self.name}.model.export:checkpoint_weights")(checkpoint, model)
