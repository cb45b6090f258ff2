"""What this adapter cannot do, refused by name before a run starts."""

from fnmatch import fnmatchcase
from typing import Any

from primus_core.backend import Request

_NEEDS_TRANSFORMER_ENGINE = (
    "fp8 fp4 fp8_param_gather fp4_param_gather tp_comm_overlap use_precision_aware_optimizer "
    "use_te_activation_func use_transformer_engine_op_fuser te_rng_tracker te_precision_config_file "
    "qk_clip log_max_attention_logit delay_wgrad_compute cpu_offloading_num_layers"
)
# Ways to speed up Megatron's own layers, each of which the tuned path does itself.
_STOCK_FUSIONS = (
    "masked_softmax_fusion apply_rope_fusion bias_*_fusion cross_entropy_loss_fusion "
    "cross_entropy_fusion_impl fused_residual_rmsnorm attention_softmax_in_fp32"
)


def _matching(settings: dict[str, Any], patterns: str) -> list[str]:
    return [key for key in settings if any(fnmatchcase(key, pattern) for pattern in patterns.split())]


def check_limits(request: Request, native: dict[str, Any]) -> None:
    """Also takes back the native fusions that the tuned path replaces."""
    experiment, cpu = request.experiment, request.machine.device == "cpu"
    train = experiment.train

    def refuse(problem: str, *keys: str) -> None:
        raise experiment.error(problem, *(key if "." in key else f"megatron.{key}" for key in keys))

    if request.precision in ("fp8", "mxfp8"):
        refuse(f"{request.precision} is not supported on Megatron. Use bf16.", "train.precision")
    if experiment.parallel.schedule != "1f1b":
        refuse("Megatron has no zero-bubble schedule. The titan backend does.", "parallel.schedule")
    if experiment.parallel.shard == "weights":
        refuse("FSDP is not supported on Megatron. The titan backend has it.", "parallel.shard")
    if cpu and (experiment.profile.memory or experiment.profile.nvtx):
        refuse("this needs a GPU", "profile.memory" if experiment.profile.memory else "profile.nvtx")
    if (experiment.profile.start_step or 0) > train.steps:
        refuse(f"the run ends at step {train.steps}", "profile.start_step")
    if native["transformer_impl"] != "local":
        refuse(
            "Transformer Engine's layers are not supported. The default path needs none.", "transformer_impl"
        )
    for key in _matching(native, _NEEDS_TRANSFORMER_ENGINE):
        if native[key]:
            refuse("this needs Transformer Engine's layers, which are not supported", key)
    for key in ("use_torch_fsdp2", "use_megatron_fsdp", "async_save"):
        if native.get(key):
            refuse("this is not supported", key)
    if native.get("ckpt_format", "torch_dist") != "torch_dist":
        refuse("resuming and exporting need the torch_dist format", "ckpt_format")
    if cpu and native["distributed_backend"] != "gloo":
        refuse("a run on the CPU needs gloo", "distributed_backend")
    if train.kernels == "stock":
        if experiment.parallel.context > 1:
            refuse("Megatron's own attention cannot split the context. Use the tuned path.", "train.kernels")
        for key in _matching(native, "sequence_parallel gradient_accumulation_fusion masked_softmax_fusion"):
            if native[key]:
                refuse("Megatron's own layers need Apex or Transformer Engine for this", key)
        if native.get("attention_backend") in ("flash", "fused"):
            refuse("Megatron's own attention is unfused. Use the tuned path.", "attention_backend")
    else:
        native.update({key: False for key in _matching(native, _STOCK_FUSIONS) if native[key] is True})
        native.pop("cross_entropy_fusion_impl", None)
    if native["gradient_accumulation_fusion"] and "weight_grad" in request.unselected:
        refuse(
            "this needs the patch weight_grad, which PRIMUS_PATCHES leaves out",
            "gradient_accumulation_fusion",
        )
    if native.get("grad_reduce_in_bf16") and "gradient_accumulation_fusion" not in experiment.native:
        native["gradient_accumulation_fusion"] = False
    if experiment.data.seq_length % (2 * experiment.parallel.context) and experiment.parallel.context > 1:
        pieces = 2 * experiment.parallel.context
        refuse(
            f"each row is cut into {pieces} pieces, so data.seq_length must be a multiple of that",
            "parallel.context",
        )


def superseded(request: Request, own: dict[str, Any]) -> list[str]:
    keys = _matching(own, _STOCK_FUSIONS) if request.experiment.train.kernels != "stock" else []
    return [f"the tuned path has its own kernels, so these have no effect: {', '.join(keys)}"] if keys else []
