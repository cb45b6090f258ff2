"""`attention_backend` against the `NVTE_*_ATTN` variables that some images bake in.

Megatron asserts that each is unset or equal to what the backend wants.
"""

import os

from primus_core.backend import Experiment

VARIABLES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")
SDPA_VARIABLES = {
    "cudnn": "NVTE_FUSED_ATTN",
    "flash": "NVTE_FLASH_ATTN",
    "memory-efficient": "NVTE_FUSED_ATTN",
    "unfused": "NVTE_UNFUSED_ATTN",
}
"""For each of PyTorch's kernels, the variable that allows it."""
_WANTED = {"flash": "100", "fused": "010", "unfused": "001", "local": "000"}


def reconcile(experiment: Experiment) -> tuple[dict[str, str], list[str]]:
    """The three variables' values, and notes on any that were overridden."""
    backend = experiment.native.get("attention_backend", "auto")
    given = {name: value for name in VARIABLES if (value := (os.environ | experiment.env).get(name))}
    if backend == "auto":
        values = dict.fromkeys(VARIABLES, "1") | given
        if set(values.values()) == {"0"}:
            problem = f"{', '.join(VARIABLES)} are all 0, which leaves `auto` nothing to choose from"
            raise experiment.error(problem, "megatron.attention_backend")
        return values, []
    values = dict(zip(VARIABLES, _WANTED[backend], strict=True))
    changed = [f"{name}={value} -> {values[name]}" for name, value in given.items() if value != values[name]]
    return values, [f"attention_backend {backend} overrides {', '.join(changed)}"] if changed else []
