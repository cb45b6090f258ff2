"""The backend as core sees it. Importing this does not import MaxText."""

from primus_core.backend import Backend, LazyBackend
from primus_maxtext.config.aliases import ALIASES
from primus_maxtext.config.translate import translate
from primus_maxtext.patches import PATCHES

BACKEND: Backend = LazyBackend(
    name="maxtext",
    packages=("primus-maxtext", "maxtext", "jax", "flax", "orbax-checkpoint"),
    aliases=ALIASES,
    plan=translate,
    patches=lambda: PATCHES,
)
