"""The adapter as core sees it. Megatron is imported only by the methods that need it."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from primus_core.backend import Alias, Backend, Checkpoint, Model, NativeKey, Patch, Request, Translation
from primus_megatron.config.aliases import ALIASES
from primus_megatron.config.translate import translate
from primus_megatron.patches import PATCHES
from primus_megatron.patches.extensions import hide

if TYPE_CHECKING:
    from primus_core.training import Run, Weights


class Megatron:
    name = "megatron"
    packages: Sequence[str] = ("primus-megatron", "megatron-core", "primus-kernels", "torch", "triton")
    aliases: Sequence[Alias] = ALIASES
    nested = False

    def schema(self) -> list[NativeKey]:
        hide(sys.modules)  # they may not load on a machine with no GPU
        from primus_megatron.config.schema import read_schema

        return read_schema()

    def plan(self, request: Request) -> Translation:
        return translate(request)

    def patches(self) -> Sequence[Patch]:
        return PATCHES

    def train(self, run: "Run") -> None:
        from primus_megatron.train.pretrain import train

        train(run)

    def export(self, checkpoint: Checkpoint, model: Model) -> "Weights":
        hide(sys.modules)
        from primus_megatron.model.export import checkpoint_weights

        return checkpoint_weights(checkpoint.path, model)


BACKEND: Backend = Megatron()
