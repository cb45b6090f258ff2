"""`train.precision` and the native `quantization` key, as one of MaxText's recipes."""

from typing import Any

from primus_core.backend import Request
from primus_maxtext.config.refused import CALIBRATION

# The recipes that each precision allows, its default first.
_RECIPES = {
    "fp32": ("",),
    "bf16": ("", "int8"),
    "fp8": ("fp8_full", "fp8"),
}
_THROUGH_QWIX = ("fp8_full", "int8")


def precision(request: Request) -> dict[str, Any]:
    experiment, own = request.experiment, request.experiment.native
    if request.precision not in _RECIPES:
        problem = f"{request.precision} is not supported on MaxText. Use bf16 or fp8."
        raise experiment.error(problem, "train.precision")
    allowed = _RECIPES[request.precision]
    recipe = own.get("quantization", allowed[0])
    if recipe not in allowed:
        fitting = [name for name, recipes in _RECIPES.items() if recipe in recipes]
        known = ", ".join(each for recipes in _RECIPES.values() for each in recipes if each)
        raise experiment.error(
            f"this needs train.precision {fitting[0]}, and the run has {request.precision}"
            if fitting
            else f"Primus supports these recipes: {known}",
            "maxtext.quantization",
        )
    if recipe == "fp8" and request.layout.micro_batches > 1:
        raise experiment.error(
            "this recipe's scales are not updated when gradients accumulate. "
            "Use fp8_full, or one micro-batch a step.",
            "maxtext.quantization",
        )
    for key in CALIBRATION:
        if key in own and recipe != "fp8_full":
            raise experiment.error("only the recipe fp8_full reads this", f"maxtext.{key}")
    return {
        "dtype": "float32" if request.precision == "fp32" else "bfloat16",
        # A GPU's default for fp32 is TF32.
        "matmul_precision": "highest" if request.precision == "fp32" else "default",
        "quantization": recipe,
        "use_qwix_quantization": recipe in _THROUGH_QWIX,
        "quantize_router_proj": False,
    }
