"""The one table between neutral keys and TorchTitan's names for them."""

from typing import Any

from primus_core.backend import Alias

_PRECISIONS = {"bfloat16": "bf16", "float32": "fp32"}


def _precision(name: Any) -> str:
    if str(name) not in _PRECISIONS:
        raise ValueError(f"expected one of {', '.join(_PRECISIONS)}; got {name!r}")
    return _PRECISIONS[name]


# TorchTitan gets the neutral value as it is, or through `to_native`.
DIRECT = (
    Alias("data.seq_length", "training.seq_len"),
    Alias("train.steps", "training.steps"),
    Alias("train.global_batch_size", "training.global_batch_size"),
    Alias("train.seed", "debug.seed"),
    Alias("train.deterministic", "debug.deterministic"),
    Alias("train.recompute", "activation_checkpoint.mode"),
    Alias("optimizer.name", "optimizer.name", lambda name: "AdamW", lambda name: str(name).lower()),
    Alias("optimizer.lr", "optimizer.lr"),
    Alias("optimizer.warmup_steps", "lr_scheduler.warmup_steps"),
    Alias("optimizer.weight_decay", "optimizer.weight_decay"),
    Alias("optimizer.beta1", "optimizer.beta1"),
    Alias("optimizer.beta2", "optimizer.beta2"),
    Alias("optimizer.eps", "optimizer.eps"),
    # TorchTitan cannot turn clipping off, and a limit of 0 would zero every gradient.
    Alias("optimizer.clip_grad", "training.max_norm", lambda limit: limit or 1e30),
    Alias("parallel.tensor", "parallelism.tensor_parallel_degree"),
    Alias("parallel.pipeline", "parallelism.pipeline_parallel_degree"),
    Alias("parallel.context", "parallelism.context_parallel_degree"),
    Alias("parallel.expert", "parallelism.expert_parallel_degree"),
    Alias("parallel.expert_tensor", "parallelism.expert_tensor_parallel_degree", lambda ranks: ranks or 1),
)

# Names that users may write, whose value core consumes or `translate` works out.
INDIRECT = (
    Alias("train.precision", "training.mixed_precision_param", to_neutral=_precision),
    Alias("optimizer.decay_steps", "lr_scheduler.total_steps"),
    Alias("optimizer.schedule", "lr_scheduler.decay_type"),
    Alias("parallel.overlap_tensor", "parallelism.enable_async_tensor_parallel"),
    Alias("checkpoint.enabled", "checkpoint.enable"),
    Alias("checkpoint.every", "checkpoint.interval"),
    Alias("checkpoint.keep", "checkpoint.keep_latest_k"),
    Alias("checkpoint.step", "checkpoint.load_step", to_neutral=lambda step: None if step == "-1" else step),
    Alias("eval.every", "validation.freq"),
    Alias("eval.steps", "validation.steps"),
    Alias("log.every", "metrics.log_freq"),
    Alias("log.tensorboard", "metrics.enable_tensorboard"),
)

ALIASES = DIRECT + INDIRECT
