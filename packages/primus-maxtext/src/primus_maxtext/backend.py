"""The adapter as core sees it. MaxText and JAX are imported only by the methods that need them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from primus_core.backend import Alias, Backend, Checkpoint, Model, NativeKey, Patch, Request, Translation
from primus_maxtext.config.aliases import ALIASES
from primus_maxtext.config.translate import translate
from primus_maxtext.patches import PATCHES

if TYPE_CHECKING:
    from primus_core.training import Run, Weights


class MaxText:
    name = "maxtext"
    packages: Sequence[str] = ("primus-maxtext", "maxtext", "jax", "flax", "orbax-checkpoint")
    aliases: Sequence[Alias] = ALIASES
    nested = False

    def schema(self) -> list[NativeKey]:
        from primus_maxtext.config.schema import read_schema

        return read_schema()

    def plan(self, request: Request) -> Translation:
        return translate(request)

    def patches(self) -> Sequence[Patch]:
        return PATCHES

    def train(self, run: "Run") -> None:
        from primus_maxtext.train.pretrain import train

        train(run)

    def export(self, checkpoint: Checkpoint, model: Model) -> "Weights":
        from primus_maxtext.model.export import checkpoint_weights

        return checkpoint_weights(checkpoint, model)


BACKEND: Backend = MaxText()
