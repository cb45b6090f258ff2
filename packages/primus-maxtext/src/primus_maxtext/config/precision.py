"""`train.precision` and the native `quantization` key, as one of MaxText's recipes."""

from typing import Any

from primus_core.backend import Request
from primus_maxtext.config.refused import CALIBRATION

# The recipes that each precision allows, its default first.
_RECIPES = {
    "fp32": ("",),
    "bf16": ("", "int8"),
    "fp8": ("fp8_full", "fp8", "nanoo_fp8"),
}
THROUGH_QWIX = ("fp8_full", "int8")


def recipe_of(request: Request) -> str:
    """Unchecked."""
    default = "nanoo_fp8" if _is_fnuz(request) else _RECIPES[request.precision][0]
    return str(request.experiment.native.get("quantization", default))


def _is_fnuz(request: Request) -> bool:
    return request.precision == "fp8" and request.machine.is_gfx942


def precision(request: Request) -> dict[str, Any]:
    experiment, own = request.experiment, request.experiment.native
    if request.precision not in _RECIPES:
        problem = f"{request.precision} is not supported on MaxText. Use bf16 or fp8."
        raise experiment.error(problem, "train.precision")
    allowed = _RECIPES[request.precision]
    card = request.machine.name
    fnuz, recipe = _is_fnuz(request), recipe_of(request)
    if recipe not in allowed:
        fitting = [name for name, recipes in _RECIPES.items() if recipe in recipes]
        known = ", ".join(each for recipes in _RECIPES.values() for each in recipes if each)
        raise experiment.error(
            f"this needs train.precision {fitting[0]}, and the run has {request.precision}"
            if fitting
            else f"Primus supports these recipes: {known}",
            "maxtext.quantization",
        )
    if request.machine.vendor and fnuz != (recipe == "nanoo_fp8"):
        raise experiment.error(
            f"the {card} lacks this recipe's FP8 formats. Leave this out.", "maxtext.quantization"
        )
    if recipe in ("fp8", "nanoo_fp8") and (count := request.layout.micro_batches) > 1:
        whole = count * request.layout.micro_batch_size
        raise experiment.error(
            f"the scales of the recipe {recipe} are not updated when gradients accumulate. "
            f"Set train.micro_batch_size to {whole}, or use {'bf16' if fnuz else 'fp8_full'}.",
            *("maxtext.quantization", "train.precision"),
        )
    for key in CALIBRATION:
        if key in own and recipe != "fp8_full":
            raise experiment.error("only the recipe fp8_full reads this", f"maxtext.{key}")
    return {
        "dtype": "float32" if request.precision == "fp32" else "bfloat16",
        # A GPU's default for fp32 is TF32.
        "matmul_precision": "highest" if request.precision == "fp32" else "default",
        "quantization": recipe,
        "use_qwix_quantization": recipe in THROUGH_QWIX,
        "quantize_router_proj": False,
    }
