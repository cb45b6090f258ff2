"""The overrides of `framework: torchtitan`."""

import os

from primus_core.config.experiment import Experiment
from primus_core.loading.amd.job import OUR_FP8, Framework, Job

_DEFAULTS = {
    "training.steps": "10000",
    "training.local_batch_size": "8",
    "training.mock_data": "true",
    "training.dataset": "c4",
    "training.mixed_precision_param": "bfloat16",
    "optimizer.lr": "8e-4",
    "lr_scheduler.warmup_steps": "200",
    "lr_scheduler.decay_type": "linear",
    "checkpoint.enable": "false",
    "checkpoint.interval": "500",
    "checkpoint.keep_latest_k": "10",
    "validation.enable": "false",
}

_RENAMED = {
    "training.steps": "train.steps",
    "training.seq_len": "data.seq_length",
    "training.seed": "train.seed",
    "training.deterministic": "train.deterministic",
    "training.max_norm": "optimizer.clip_grad",
    "optimizer.lr": "optimizer.lr",
    "optimizer.eps": "optimizer.eps",
    "optimizer.beta1": "optimizer.beta1",
    "optimizer.beta2": "optimizer.beta2",
    "optimizer.weight_decay": "optimizer.weight_decay",
    "lr_scheduler.total_steps": "optimizer.decay_steps",
    "activation_checkpoint.mode": "train.recompute",
    "parallelism.tensor_parallel_degree": "parallel.tensor",
    "parallelism.pipeline_parallel_degree": "parallel.pipeline",
    "parallelism.context_parallel_degree": "parallel.context",
    "parallelism.expert_parallel_degree": "parallel.expert",
    "checkpoint.enable": "checkpoint.enabled",
    "checkpoint.interval": "checkpoint.every",
    "checkpoint.keep_latest_k": "checkpoint.keep",
    "metrics.log_freq": "log.every",
    "metrics.enable_tensorboard": "log.tensorboard",
    "profiling.enable_memory_snapshot": "profile.memory",
}

_IDLE = {
    "the run folder has a place for this": "checkpoint.folder metrics.save_tb_folder profiling.save_*_folder",
    "every checkpoint holds the whole state. `primus export` writes the weights alone": (
        "checkpoint.last_save_model_only checkpoint.export_dtype"
    ),
    "a save is finished before the next step": "checkpoint.async_mode",
    "the console follows NO_COLOR": "metrics.disable_color_printing",
    "this picks among kernels for the same mathematics, and the tuned path has its own": (
        "primus_turbo.use_classic_attention primus_turbo.use_turbo_async_tp parallelism.enable_async_tensor_parallel"
    ),
    "weights are gathered in bf16, and then cast to FP8": (
        "quantize.linear.float8.enable_fsdp_float8_all_gather quantize.linear.float8.precompute_*"
    ),
    "tensor parallelism does not split an expert's width": "parallelism.expert_tensor_parallel_degree",
}

_LACKING = {"attention in FP8 is not supported": "primus_turbo.enable_attention_float8"}

_OUR_KERNELS = (
    "primus_turbo.enable_primus_turbo primus_turbo.use_turbo_attention primus_turbo.use_turbo_grouped_mm"
)
# The schedule, and the pieces of the model on each rank.
_SCHEDULES = {
    "1f1b": ("1f1b", 1),
    "interleaved1f1b": ("1f1b", 2),
    "interleavedzerobubble": ("zb-h1", 2),
    "zbvzerobubble": ("zbv", 2),
}


def _rules(job: Job) -> None:
    _precision(job)
    _data(job)
    draft = job.experiment()
    _schedule(job, draft)
    _pipeline(job, draft)
    _batches(job, draft)
    _speed(job, draft)
    _reports(job, draft)
    job.require("optimizer.name", "adamw", "the optimizer is AdamW")
    if draft.model.moe:
        job.copy("debug.moe_force_load_balance", "model.moe.force_balance")
    job.idle("debug.moe_force_load_balance", "this model has no experts")


def _precision(job: Job) -> None:
    if "train.precision" in job.verdicts["model"].sets and not job.typed("training.mixed_precision_param"):
        job.differs("model", job.values_of("model"), OUR_FP8)
        job.agree("training.mixed_precision_param")
        if set(job.raw("quantize.linear.float8.filter_fqns") or ()) - {"output", "router.gate"}:
            problem = "only the output layer and the routers stay out of FP8"
            job.refuse("quantize.linear.float8.filter_fqns", problem)
        job.agree("quantize.linear.float8.filter_fqns")
        job.judge("primus_turbo.use_moe_fp8 primus_turbo.use_turbo_*_linear", "translated", OUR_FP8)
    else:
        precision = {"bfloat16": "bf16", "float32": "fp32"}.get(
            job.read("training.mixed_precision_param", "text")
        )
        if precision:
            job.set("training.mixed_precision_param", {"train.precision": precision})
        job.require("training.mixed_precision_param", "", "expected bfloat16 or float32")
        job.idle(
            "quantize.* primus_turbo.use_moe_fp8 primus_turbo.use_turbo_*_linear",
            "the model's name does not end in -fp8",
        )


def _data(job: Job) -> None:
    keys = "training.mock_data training.dataset training.dataset_path"
    if job.has_own_data():
        job.idle(keys, "other data is named")
    elif job.on("training.mock_data"):
        job.copy("training.mock_data", "data.mock")
        job.idle(keys, "training.mock_data is on, as it is by default")
    elif job.raw("training.dataset_path"):
        job.copy("training.dataset_path", "data.files")
    elif job.raw("training.dataset") == "c4":
        job.differs(
            "training.dataset",
            {"data.dataset": "allenai/c4", "data.subset": "en"},
            "c4 is not streamed: all 300 GB are downloaded and tokenized first. --data.files names less.",
        )
    else:
        job.refuse("training.dataset", "only c4 is known by name. Name the files in training.dataset_path")
    job.agree(keys)


def _schedule(job: Job, draft: Experiment) -> None:
    """TorchTitan cuts the warm-up short to fit the run, and holds the peak until the decay begins."""
    total, shape = draft.optimizer.decay_steps or draft.train.steps, job.raw("lr_scheduler.decay_type")
    warmup = min(job.read("lr_scheduler.warmup_steps", "int", 0), total)
    job.set("lr_scheduler.warmup_steps", {"optimizer.warmup_steps": warmup}, "at most the whole run")
    falling = round(total * job.read("lr_scheduler.decay_ratio", "float", 1))
    job.copy("lr_scheduler.decay_type", "optimizer.schedule")
    if falling >= total - warmup:
        job.judge("lr_scheduler.decay_ratio", "translated", "the decay fills all the steps after the warm-up")
    elif not falling:
        job.set("lr_scheduler.decay_type", {"optimizer.schedule": "constant"}, "decay_ratio leaves no decay")
    elif shape == "linear":
        job.set("lr_scheduler.decay_type", {"optimizer.schedule": "wsd", "optimizer.cooldown_steps": falling})
    else:
        job.refuse(
            "lr_scheduler.decay_ratio",
            f"after holding its peak, the rate can fall only linearly, not by {shape}",
        )
    if factor := job.read("lr_scheduler.min_lr_factor", "float"):
        job.set(
            "lr_scheduler.min_lr_factor", {"optimizer.min_lr": float(f"{factor * draft.optimizer.lr:.12g}")}
        )
    job.agree("lr_scheduler.decay_ratio lr_scheduler.min_lr_factor")


def _pipeline(job: Job, draft: Experiment) -> None:
    key = "parallelism.pipeline_parallel_schedule"
    if draft.parallel.pipeline == 1:
        job.idle("parallelism.pipeline_parallel_*", "there is one pipeline stage")
    elif found := _SCHEDULES.get(str(job.raw(key)).lower()):
        job.set(key, {"parallel.schedule": found[0], "parallel.virtual_stages": found[1]})
    job.require(key, "", "expected 1F1B, Interleaved1F1B, InterleavedZeroBubble or ZBVZeroBubble")


def _batches(job: Job, draft: Experiment) -> None:
    parallel, local = draft.parallel, "training.local_batch_size"
    shard, replicate = (f"parallelism.data_parallel_{name}_degree" for name in ("shard", "replicate"))
    rows, group, copies = job.read(local, "int", 8), job.read(shard, "int", -1), job.read(replicate, "int", 1)
    micro = (
        job.read("parallelism.pipeline_parallel_microbatch_size", "int", 1) if parallel.pipeline > 1 else rows
    )
    values, replicas = {"train.micro_batch_size": micro}, group * copies
    whole = job.read("training.global_batch_size", "int", -1)
    if group < 1 and (copies > 1 or (whole < 1 and not job.typed("train.global_batch_size"))):
        nodes, each = job.size(local)
        replicas = max(nodes * each // (parallel.tensor * parallel.pipeline * parallel.context), 1)
    if whole > 0:
        job.copy("training.global_batch_size", "train.global_batch_size")
    elif not job.typed("train.global_batch_size"):
        values["train.global_batch_size"] = rows * replicas
    job.set(local, values)
    if copies > 1:
        job.split_over(replicate, max(replicas // copies, 1))
    job.agree(f"{shard} {replicate} training.global_batch_size parallelism.pipeline_parallel_microbatch_size")


def _speed(job: Job, draft: Experiment) -> None:
    for key in job.pending(_OUR_KERNELS):
        if job.on(key):
            job.set(key, {}, "the tuned path's own kernels, which are on by default")
    job.idle(_OUR_KERNELS, "train.kernels chooses the kernels")
    if draft.train.recompute != "selective":
        job.idle("activation_checkpoint.selective_ac_option", "activation_checkpoint.mode is not selective")
    if draft.train.kernels != "stock" or draft.model.moe:
        job.idle("compile.*", "the tuned path has its own kernels, and compiles nothing")
    elif not job.on("compile.enable"):
        job.idle("compile.components compile.backend", "compile.enable is off")
    job.idle(
        "parallelism.fsdp_reshard_after_forward",
        "split weights are let go after each forward pass. `parallel.shard: optimizer` keeps them",
    )


def _reports(job: Job, draft: Experiment) -> None:
    if job.on("metrics.enable_wandb"):
        job.set("metrics.enable_wandb", {"log.wandb": os.environ.get("WANDB_PROJECT", "torchtitan")})
    step = job.read("profiling.profile_freq", "int", 10)
    if job.on("profiling.enable_profiling") and step <= draft.train.steps:
        job.differs("profiling.enable_profiling", {"profile.start_step": step}, f"only step {step} is traced")
        job.agree("profiling.profile_freq")
    job.agree("metrics.enable_wandb")
    job.idle("profiling.enable_profiling profiling.profile_freq", "no step of this run is traced")
    if job.on("validation.enable"):
        job.set("validation.enable", {} if "validation.freq" in job.given else {"eval.every": 10})
    else:
        job.set("validation.enable", {"eval.steps": 0})
        job.idle("validation.*", "validation.enable is off")


TORCHTITAN = Framework("titan", _DEFAULTS, _RENAMED, _IDLE, _LACKING, _rules)
