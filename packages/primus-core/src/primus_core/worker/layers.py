"""The settings that the shared PyTorch layers read, whichever engine runs them."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.lora import TOKEN_ROWS
from primus_core.model.specs import layer_specs
from primus_core.model.teacher import open_teacher
from primus_core.model.vision import Vision
from primus_core.model.weights import Weights, base_weights
from primus_core.worker.run import Run


def layer_settings(run: Run) -> dict[str, Any]:
    """Keywords for the `Host` of `primus_kernels.layers`."""
    model, lora = run.experiment.model, run.experiment.lora
    parallel = run.experiment.parallel
    settings = _model_settings(run, model) | {
        "splits_experts": (parallel.expert_tensor or 1) > 1,
        "overlaps_tensor": parallel.overlap_tensor,
        "overlaps_experts": parallel.overlap_expert,
    }
    settings["vision"] = lambda: Vision(model, model.from_).tower()
    settings["loss_options"] = run.experiment.loss_options
    by_length = (
        model.rope_scaling and model.rope_scaling.type == "longrope"
    )  # which a pair's samples differ in
    settings["shares_prompts"] = bool(run.experiment.objective.preferences) and not by_length
    if lora:
        settings |= {"lora": lora.shapes(model), "lora_scale": lora.scale, "lora_dropout": lora.dropout}
        settings["quantized"] = bool(lora.quantize)
    return settings


def reference_settings(run: Run) -> dict[str, Any]:
    """Keywords for the `ReferenceModel` of `primus_kernels.layers`: the model as it is before the first step."""
    model, lora = run.experiment.model, run.experiment.lora
    trained = lora.shapes(model) if lora else {}
    base = cache(partial(base_weights, model, run.experiment.train.seed))  # a resumed run may not need them
    adapter = cache(run.initial_adapter)

    def source(name: str) -> NDArray[Any]:
        weights = adapter() if name in trained else base()
        assert weights
        values = weights(name)
        if lora and lora.tokens and TOKEN_ROWS.get(name) in trained:
            values = values.astype(np.float32)
            values[list(lora.tokens)] = adapter()(TOKEN_ROWS[name])
        return values

    return layer_settings(run) | _decoder_settings(model, source) | {"lora_dropout": 0.0}


def teacher_settings(run: Run) -> dict[str, Any]:
    """Keywords for the `Teacher` of `primus_kernels.layers`. `train.precision: fp8` is for the student alone."""
    distill = run.experiment.distill
    assert distill
    model, weights = open_teacher(distill.teacher)
    precision = {"fp8": False, "fp8_weights": distill.teacher_precision == "fp8"}
    return _model_settings(run, model) | _decoder_settings(model, weights) | precision


def _decoder_settings(model: Model, source: Weights) -> dict[str, Any]:
    return {"specs": layer_specs(model), "tied": model.tie_embeddings, "source": source}


def _model_settings(run: Run, model: Model) -> dict[str, Any]:
    train = run.experiment.train
    return {
        "hidden_size": model.hidden_size,
        "norm_eps": model.norm_eps,
        "zero_centered_norms": model.zero_centered_norms,
        "logits_scaling": model.logits_scaling,
        "logit_softcap": model.logit_softcap,
        "z_loss": train.z_loss,
        "impl": "reference" if train.kernels == "stock" else train.kernels,
        "report": run.kernel,
        "error": ConfigError,
        "packed": run.experiment.packed,
        "deterministic": train.deterministic,
        "fp8": run.plan.precision == "fp8",
    }
