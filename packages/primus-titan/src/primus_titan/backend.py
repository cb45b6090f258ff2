"""The adapter as core sees it. TorchTitan is imported only by the methods that need it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from primus_core.backend import Alias, Backend, Checkpoint, Model, NativeKey, Patch, Request, Translation
from primus_titan.config.aliases import ALIASES
from primus_titan.config.translate import translate
from primus_titan.patches import PATCHES

if TYPE_CHECKING:
    from primus_core.training import Run, Weights


class Titan:
    name = "titan"
    packages: Sequence[str] = ("primus-titan", "torchtitan", "primus-kernels", "torch", "triton")
    aliases: Sequence[Alias] = ALIASES
    nested = True

    def schema(self) -> list[NativeKey]:
        from primus_titan.config.schema import read_schema

        return read_schema()

    def plan(self, request: Request) -> Translation:
        return translate(request)

    def patches(self) -> Sequence[Patch]:
        return PATCHES

    def train(self, run: "Run") -> None:
        from primus_titan.train.pretrain import train

        train(run)

    def export(self, checkpoint: Checkpoint, model: Model) -> "Weights":
        from primus_titan.model.export import checkpoint_weights

        return checkpoint_weights(checkpoint.path, model)


BACKEND: Backend = Titan()
