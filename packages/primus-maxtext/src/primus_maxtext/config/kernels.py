"""The choice of attention kernel and of what to recompute."""

from importlib.metadata import distributions
from typing import Any

from primus_core.backend import Experiment, Machine, Request
from primus_maxtext.config.refused import REMAT_TENSORS

_ATTENTION = ("dot_product", "cudnn_flash_jax", "flash")
_REMAT = {"none": "none", "selective": "minimal_with_context", "full": "full"}
_SELECTIVE = (
    *("minimal", "minimal_with_context", "save_dot_with_context_except_mlp", "save_dot_except_mlpwi"),
    *("save_dot_except_mlp", "save_qkv_proj", "save_out_proj", "custom"),
)


def attention(experiment: Experiment, machine: Machine, precision: str) -> tuple[str, str]:
    """MaxText's name for the kernel, and the reason for it."""
    no_cudnn = _why_no_cudnn(experiment, machine, precision)
    if asked := experiment.native.get("attention"):
        if asked not in _ATTENTION:
            raise experiment.error(f"Primus supports {', '.join(_ATTENTION)}", "maxtext.attention")
        if asked == "cudnn_flash_jax" and no_cudnn:
            raise experiment.error(no_cudnn, "maxtext.attention")
        if asked == "flash" and machine.device == "cpu":
            raise experiment.error("this kernel needs a GPU", "maxtext.attention")
        if asked == "flash" and (experiment.model.window or experiment.parallel.context > 1):
            raise experiment.error("this kernel takes only whole rows and plain heads", "maxtext.attention")
        return asked, "maxtext.attention asks for it"
    # On a GPU, MaxText's own pick would leave out Llama 4's chunks.
    if experiment.train.kernels == "stock" and not experiment.model.window:
        return "autoselected", "train.kernels is stock"
    if machine.vendor == "amd":
        why = _why_no_transformer_engine(experiment, precision)
        return (
            ("dot_product", why) if why else ("cudnn_flash_te", "Transformer Engine's fused attention fits")
        )
    return ("dot_product", no_cudnn) if no_cudnn else ("cudnn_flash_jax", "cuDNN's fused attention fits")


def _why_no_transformer_engine(experiment: Experiment, precision: str) -> str | None:
    """On ROCm, MaxText's `cudnn_flash_te` runs Composable Kernel's attention."""
    # From the installed files, because importing it takes seconds. Its JAX part is a library of its own.
    versions = [
        each.version
        for each in distributions()
        if each.name.replace("-", "_").startswith("transformer_engine")
        and any(file.match("transformer_engine_jax*.so") for file in each.files or ())
    ]
    if not versions:
        return "fused attention on an AMD GPU needs Transformer Engine's JAX extension"
    if versions[0].startswith(("2.12.", "2.13.")):
        return f"MaxText's fused attention does not work with Transformer Engine {versions[0]}"
    if experiment.objective.conversations or experiment.data.document_masking:
        return (
            "MaxText gives Transformer Engine one length for each row, which would join samples or documents"
        )
    return _why_not_fused(experiment, precision)


def _why_no_cudnn(experiment: Experiment, machine: Machine, precision: str) -> str | None:
    if machine.vendor != "nvidia":
        return "cuDNN attention needs an NVIDIA GPU"
    return _why_not_fused(experiment, precision)


def _why_not_fused(experiment: Experiment, precision: str) -> str | None:
    model, width = experiment.model, experiment.model.head_dim
    if precision == "fp32":
        return "fused attention has no fp32"
    if model.latent_attention or model.window or model.attention_softcap:
        return "MaxText's fused attention takes only plain causal heads"
    if experiment.parallel.context > 1:
        return "MaxText's fused attention cannot split the context"
    if width % 8 or width > 128:
        return f"fused attention needs a head_dim that is a multiple of 8 and at most 128, not {width}"
    if experiment.data.seq_length % 2:
        return "fused attention needs an even data.seq_length"
    return None


def recomputation(request: Request) -> dict[str, Any]:
    experiment, own = request.experiment, request.experiment.native
    recompute = experiment.train.recompute
    policy = own.get("remat_policy", _REMAT[recompute])
    if policy != _REMAT[recompute]:
        if policy not in (*_SELECTIVE, *_REMAT):
            raise experiment.error(f"Primus supports {', '.join(_SELECTIVE)}", "maxtext.remat_policy")
        if recompute != (needed := policy if policy in _REMAT else "selective"):
            raise experiment.error(f"this needs train.recompute {needed}", "maxtext.remat_policy")
    for key in REMAT_TENSORS:
        if key in own and policy != "custom":
            raise experiment.error("only `remat_policy: custom` reads this", f"maxtext.{key}")
    return {"remat_policy": policy}
