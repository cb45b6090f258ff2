"""What this adapter cannot do, refused by name before a run starts."""

from typing import Any

from primus_core.backend import Experiment, Request

# Every neutral key that the adapter or core acts on. Core may be newer than the adapter, so a key that is
# not here must keep its default.
_UNDERSTOOD = {
    "": "version backend output data checkpoint eval launch log env",
    "model": (
        "preset from_ init init_std num_layers hidden_size ffn_hidden_size num_heads num_kv_heads head_dim "
        "vocab_size max_positions tie_embeddings qkv_bias qk_norm norm_eps rope_theta"
    ),
    "model.rope_scaling": "type factor original_positions low_freq_factor high_freq_factor",
    "train": "steps global_batch_size micro_batch_size precision kernels recompute seed deterministic",
    "optimizer": (
        "lr min_lr warmup_steps schedule decay_steps cooldown_steps weight_decay beta1 beta2 eps clip_grad"
    ),
    "parallel": "tensor context expert shard shard_ranks",
    "profile": "start_step steps",
}
_HINTS = {
    "parallel.pipeline": "MaxText's pipeline has none of these schedules. Use parallel.shard or parallel.tensor",
    "profile.nvtx": "XLA marks its own ranges under Nsight Systems, with no switch",
    "profile.memory": "JAX records no allocation history. The trace of profile.start_step shows memory use",
}


def check_limits(request: Request) -> None:
    experiment = request.experiment
    _check_understood(experiment, experiment, "")
    if experiment.train.kernels in ("triton", "reference"):
        raise experiment.error(
            "Primus's kernels are written for PyTorch. Use auto or stock, or the megatron backend.",
            "train.kernels",
        )
    scaling = experiment.model.rope_scaling
    if scaling and scaling.type not in ("linear", "llama3"):
        raise experiment.error(_lacking("model.rope_scaling.type", scaling.type), "model.rope_scaling.type")


def _check_understood(experiment: Experiment, section: Any, path: str) -> None:
    for name, field in type(section).model_fields.items():
        key, value = f"{path}.{name}".lstrip("."), getattr(section, name)
        if key in _UNDERSTOOD:
            if value is not None:
                _check_understood(experiment, value, key)
        elif name not in _UNDERSTOOD[path].split() and value != field.get_default(call_default_factory=True):
            inner = [f"{key}.{each}" for each in getattr(type(value), "model_fields", ())]
            raise experiment.error(_lacking(key, None if inner else value), key, *inner)


def _lacking(key: str, value: Any) -> str:
    what = key if value is None else f"{key}: {str(value).lower()}"
    hint = f" {_HINTS[key]}." if key in _HINTS else ""
    return f"the maxtext backend does not support `{what}`. The megatron backend does.{hint}"
