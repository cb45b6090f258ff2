"""The settings that the shared PyTorch layers read, whichever engine runs them."""

from typing import Any

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.worker.run import Run


def layer_settings(run: Run) -> dict[str, Any]:
    """Keywords for the `Host` of `primus_kernels.layers`."""
    model, lora = run.experiment.model, run.experiment.lora
    settings = _model_settings(run, model)
    if lora:
        settings |= {"lora": lora.shapes(model), "lora_scale": lora.scale, "lora_dropout": lora.dropout}
        settings["quantized"] = bool(lora.quantize)
    return settings


def _model_settings(run: Run, model: Model) -> dict[str, Any]:
    train = run.experiment.train
    return {
        "hidden_size": model.hidden_size,
        "norm_eps": model.norm_eps,
        "zero_centered_norms": model.zero_centered_norms,
        "logits_scaling": model.logits_scaling,
        "logit_softcap": model.logit_softcap,
        "impl": "reference" if train.kernels == "stock" else train.kernels,
        "report": run.kernel,
        "error": ConfigError,
        "packed": run.experiment.packed,
        "deterministic": train.deterministic,
        "fp8": run.plan.precision == "fp8",
    }
