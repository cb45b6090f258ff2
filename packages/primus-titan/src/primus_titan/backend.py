"""The backend as core sees it. Importing this does not import TorchTitan."""

from primus_core.backend import Backend, LazyBackend
from primus_titan.config.aliases import ALIASES
from primus_titan.config.projection import TRAITS
from primus_titan.config.translate import translate
from primus_titan.patches import PATCHES

BACKEND: Backend = LazyBackend(
    name="titan",
    packages=("primus-titan", "torchtitan", "primus-kernels", "torch", "triton"),
    aliases=ALIASES,
    plan=translate,
    patches=lambda: PATCHES,
    nested=True,
    traits=TRAITS,
)
