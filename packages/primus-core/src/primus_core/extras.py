"""The packages that only some features need."""

from importlib.util import find_spec

# For each extra, the modules that it brings and the packages that they come from.
_EXTRAS = {
    "eval": {"lm_eval": "lm-eval", "peft": "peft", "torch": "torch", "transformers": "transformers"},
    "generate": {"peft": "peft", "torch": "torch", "transformers": "transformers"},
    "images": {"PIL": "pillow", "transformers": "transformers"},
    "mlflow": {"mlflow": "mlflow"},
    "tensorboard": {"tensorboard": "tensorboard"},
    "wandb": {"wandb": "wandb"},
}


def missing_extra(extra: str) -> str | None:
    """What is not installed, and how to install it."""
    if not (names := [package for module, package in _EXTRAS[extra].items() if find_spec(module) is None]):
        return None
    how = f"`uv run {' '.join(f'--with {name}' for name in names)} ...` or `pip install {' '.join(names)}`"
    return f"this needs the {' and '.join(names)} package{'s' * (len(names) > 1)}: {how}"
