"""The backend as core sees it. Importing this does not import Megatron."""

import sys

from primus_core.backend import Backend, LazyBackend
from primus_megatron.config.aliases import ALIASES
from primus_megatron.config.projection import TRAITS
from primus_megatron.config.translate import translate
from primus_megatron.patches import PATCHES
from primus_megatron.patches.extensions import hide

BACKEND: Backend = LazyBackend(
    name="megatron",
    packages=("primus-megatron", "megatron-core", "primus-kernels", "torch", "triton"),
    aliases=ALIASES,
    plan=translate,
    patches=lambda: PATCHES,
    traits=TRAITS,
    before_reading=lambda: hide(sys.modules),  # they may not load on a machine with no GPU
)
