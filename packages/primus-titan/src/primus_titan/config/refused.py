"""Which of TorchTitan's settings a file may give, and for each of the others, what to use in its place."""

from fnmatch import fnmatchcase

# A key is accepted only when it is listed here, so that one that TorchTitan adds is never ignored.
_ACCEPTED = (
    "job.description job.print_config model.print_after_conversion optimizer.implementation training.gc_* "
    "parallelism.fsdp_reshard_after_forward parallelism.pipeline_parallel_*_stage_less_layers "
    "activation_checkpoint.selective_ac_option activation_checkpoint.early_stop "
    "activation_checkpoint.preserve_rng_state activation_checkpoint.determinism_check "
    "activation_checkpoint.debug compile.* comm.*_timeout_seconds debug.deterministic_warn_only"
)

# The first match wins.
_REFUSED = {
    "job.dump_folder": "use `output`",
    "job.config_file": "TOML files are not read. Put the settings under `titan:`",
    "job.save_config_file": "the run folder holds the resolved experiment, and --dry-run prints the settings",
    "model.name model.flavor": "use model.preset, or the other keys under `model`",
    "model.hf_assets_path model.tokenizer_path": "use data.tokenizer or model.from",
    "model.converters": "use train.kernels",
    "quantize.*": "TorchTitan's own quantization is not used. Set train.precision to fp8",
    "training.dtype training.mixed_precision_reduce": (
        "use train.precision, optimizer.moment_dtype or optimizer.gradient_dtype. The master weights stay fp32"
    ),
    "training.dataset* training.dataloader.*": "Primus reads the data itself. Use the keys under `data`",
    "training.local_batch_size *_microbatch_size": "use train.micro_batch_size",
    "lr_scheduler.decay_ratio": "use optimizer.schedule wsd with optimizer.cooldown_steps",
    "lr_scheduler.min_lr_factor": "use optimizer.min_lr",
    "optimizer.early_step_in_backward": "it would skip gradient accumulation and clipping",
    "parallelism.data_parallel_*": "use parallel.shard and parallel.shard_ranks",
    "parallelism.pipeline_parallel_schedule*": "use parallel.schedule",
    "parallelism.module_fqns_per_model_part *_layers_per_stage": "use parallel.virtual_stages",
    "parallelism.context_parallel_*": "use parallel.context, which always exchanges heads with an all-to-all",
    "parallelism.disable_loss_parallel": "under parallel.tensor the loss is always split over the vocabulary",
    "checkpoint.initial_load_*": "use checkpoint.from or model.from",
    "checkpoint.last_save_* checkpoint.export_dtype": "every checkpoint can be resumed. Use `primus export`",
    "checkpoint.async_mode": "asynchronous saving is not supported on TorchTitan",
    "checkpoint.*": "the run folder holds the checkpoints. Use `output`, checkpoint.every and their kin",
    "activation_checkpoint.*": "use train.recompute",
    "validation.*": "evaluation uses the training batch sizes, data.eval_files and the keys under `eval`",
    "metrics.*": "use the keys under `log`",
    "profiling.*": "use the keys under `profile`",
    "memory_estimation.* comm.mode": "use `primus project memory`",
    "debug.moe_force_load_balance": "use model.moe.force_balance",
    "comm.*": "set PyTorch's TORCH_FR_* variables under `env`",
}


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def why_refused(name: str) -> str | None:
    if _matches(name, _ACCEPTED):
        return None
    reasons = (reason for patterns, reason in _REFUSED.items() if _matches(name, patterns))
    return next(reasons, "this part of TorchTitan is not supported")
