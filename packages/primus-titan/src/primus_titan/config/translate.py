"""An experiment as the fields of TorchTitan's `JobConfig`, under dotted names."""

from operator import attrgetter
from typing import Any

from primus_core.backend import Request, Translation, check_copy_engine, check_optimizer_dtypes
from primus_titan.config.aliases import DIRECT
from primus_titan.config.layout import layout_settings
from primus_titan.config.limits import check_limits
from primus_titan.config.supported import check_supported

SPEC = "primus"
"""The name under which the worker registers its train spec."""


def translate(request: Request) -> Translation:
    experiment = request.experiment
    check_supported(experiment)
    check_limits(request)
    direct = {alias.native: alias.to_native(attrgetter(alias.neutral)(experiment)) for alias in DIRECT}
    native = _defaults(request) | experiment.native | direct | layout_settings(request) | _contract(request)
    return Translation(
        dict(sorted(native.items())), notes=(*check_optimizer_dtypes(request), *check_copy_engine(request))
    )


def _defaults(request: Request) -> dict[str, Any]:
    """What the file's `titan:` section may change."""
    stock = request.experiment.train.kernels == "stock"
    return {
        "activation_checkpoint.selective_ac_option": "op",
        "compile.components": ["model", "loss"] if stock else ["model"],
        "comm.init_timeout_seconds": request.experiment.launch.engine_timeout,
        "comm.train_timeout_seconds": request.experiment.launch.engine_timeout,
    }


def _contract(request: Request) -> dict[str, Any]:
    """What gives the neutral keys the same meaning as on other engines."""
    experiment = request.experiment
    # Selective checkpointing looks for the router by this name, and fails unless it is an `nn.Linear`.
    routers = ["moe.router.gate"] if experiment.train.kernels == "stock" else []
    return {
        "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": routers,
        "job.dump_folder": str(request.output),
        "model.name": SPEC,
        "model.flavor": SPEC,
        "training.mixed_precision_param": "float32" if request.precision == "fp32" else "bfloat16",
        "training.mixed_precision_reduce": "bfloat16" if request.bf16_gradients else "float32",
        "validation.enable": experiment.eval.steps > 0,
        "checkpoint.enable": True,
        "checkpoint.load_only": not experiment.checkpoint.enabled,
        "checkpoint.folder": request.checkpoints.name,
        "checkpoint.interval": experiment.checkpoint.every or experiment.train.steps,
        "checkpoint.last_save_model_only": False,  # the last checkpoint must resume like any other
        "checkpoint.keep_latest_k": 0,  # core removes old ones, and counts only those that are complete
    }
