"""The overrides of `framework: maxtext`."""

import math

from primus_core.config.experiment import Experiment
from primus_core.loading.amd.module import AmdModule, Framework

_DEFAULTS = {
    "steps": "1000",
    "per_device_batch_size": "12",
    "dataset_type": "synthetic",
    "dtype": "bfloat16",
    "init_weights_seed": "0",
    "learning_rate": "3e-5",
    "learning_rate_final_fraction": "0.1",
    "warmup_steps_fraction": "0.1",
    "remat_policy": "full",
    "enable_checkpointing": "false",
    "checkpoint_period": "10000",
    "max_num_checkpoints_to_keep": "0",
    "eval_interval": "-1",
    "ici_fsdp_parallelism": "-1",
    "dcn_data_parallelism": "-1",
}

_RENAMED = {
    "steps": "train.steps",
    "max_target_length": "data.seq_length",
    "init_weights_seed": "train.seed",
    "learning_rate": "optimizer.lr",
    "enable_checkpointing": "checkpoint.enabled",
    "checkpoint_period": "checkpoint.every",
    "log_period": "log.every",
}

_IDLE = {
    "workspace, work_group, user_name and exp_name give the run folder": "run_name base_output_directory",
    "downloads take the token from HF_TOKEN in the environment": "hf_access_token",
    "a save is finished before the next step": "async_checkpointing",
    "the layout is checked before the run starts": "sharding_tolerance",
    "this changes how MaxText lays a model out, and not what it computes": (
        "pure_nnx_decoder moe_dispatch_no_expert_sharding shardy param_scan_axis"
    ),
    "only inference has a key and value cache": "quantize_kvcache kv_quant_*",
    "traces stay in the run folder": "upload_all_profiler_results",
    "launch.device chooses the device": "hardware",
    "the grouped GEMM is XLA's own, which loads on every GPU": "megablox",
}

_LACKING = {
    "the optimizer's state stays on the devices": "optimizer_memory_host_offload",
    "the output layer computes in the run's precision": "logits_dot_in_fp32",
    "a checkpoint holds fp32 weights": "checkpoint_is_quantized",
}

# MaxText's mesh axes that each of our ways of splitting takes the place of.
_AXES = {
    "data": "data",
    "fsdp": "fsdp",
    "expert": "expert",
    "tensor": "tensor",
    "tensor_sequence": "tensor",
    "context": "context",
    "sequence": "context",
    "pipeline": "pipeline",
}


def _rules(amd: AmdModule) -> None:
    if amd.has_own_data():
        amd.idle("dataset_type", "other data is named")
    elif amd.raw("dataset_type") == "synthetic":
        amd.set("dataset_type", {"data.mock": True})
    else:
        amd.refuse(
            "dataset_type", "MaxText's own input pipelines are not used. Name the corpus in data.files"
        )
    _precision(amd)
    draft = amd.experiment()
    if draft.model.moe and draft.train.precision == "fp8":
        amd.notes.append("quantization: the routed experts stay in bf16")
    _schedule(amd, draft)
    _mesh(amd)
    _speed(amd, draft)
    _reports(amd, draft)


def _precision(amd: AmdModule) -> None:
    recipe = amd.read("quantization", "text", "")
    if recipe in ("fp8", "nanoo_fp8", "fp8_full"):
        amd.set("quantization", {"train.precision": "fp8"})
        if recipe != "fp8_full":
            amd.differs(
                "quantization",
                {"train.precision": "fp8"},
                "FP8 runs as nanoo_fp8 on MI300 and MI325, and as fp8_full elsewhere",
            )
        amd.agree("dtype")
    elif precision := {"bfloat16": "bf16", "float32": "fp32"}.get(amd.read("dtype", "text")):
        amd.set("dtype", {"train.precision": precision})
    if not recipe:
        amd.agree("quantization")
    if amd.raw("weight_dtype") == "bfloat16":
        amd.differs("weight_dtype", {}, "weights are kept in fp32, which takes more memory")
    amd.require("weight_dtype", "float32", "expected float32 or bfloat16")


def _schedule(amd: AmdModule, draft: Experiment) -> None:
    total = amd.read("learning_rate_schedule_steps", "int", -1)
    if total > 0:
        amd.copy("learning_rate_schedule_steps", "optimizer.decay_steps")
    amd.agree("learning_rate_schedule_steps")
    warmup = int((total if total > 0 else draft.train.steps) * amd.read("warmup_steps_fraction", "float", 0))
    amd.set("warmup_steps_fraction", {"optimizer.warmup_steps": warmup})
    floor = draft.optimizer.lr * amd.read("learning_rate_final_fraction", "float", 0)
    amd.set("learning_rate_final_fraction", {"optimizer.min_lr": float(f"{floor:.12g}")})


def _mesh(amd: AmdModule) -> None:
    """`ici` axes divide the devices of a node and `dcn` axes the nodes. One of each may be -1, for the rest."""
    inner = {axis: amd.read(f"ici_{axis}_parallelism", "int", 1) for axis in _AXES}
    stated = math.prod(inner.values()) if min(inner.values()) > 0 else None
    nodes, each = amd.size("per_device_batch_size", stated)
    sizes = dict.fromkeys(_AXES.values(), 1)
    for level, devices in (("ici", each), ("dcn", nodes)):
        axes = {axis: amd.read(f"{level}_{axis}_parallelism", "int", 1) for axis in _AXES}
        rest = max(devices // math.prod(size for size in axes.values() if size > 0), 1)
        # The trainer preset's own -1 gives way to the file's.
        open_axis = next((axis for axis in reversed(_AXES) if axes[axis] < 1), None)
        for axis, size in axes.items():
            key, way = f"{level}_{axis}_parallelism", _AXES[axis]
            sizes[way] *= rest if axis == open_axis else max(size, 1)
            if key in amd.given and way not in ("data", "fsdp") and sizes[way] > 1:
                amd.set(key, {f"parallel.{way}": sizes[way]})
    replicas = max(nodes * each // (sizes["tensor"] * sizes["context"] * sizes["pipeline"]), 1)
    if (group := sizes["fsdp"] * sizes["expert"]) < replicas:
        amd.split_over("ici_fsdp_parallelism", group)
    amd.agree(" ".join(f"?c?_{axis}_parallelism" for axis in _AXES))
    rows = int(amd.read("per_device_batch_size", "float", 12) * nodes * each)
    values = {"train.global_batch_size": rows * amd.read("gradient_accumulation_steps", "int", 1)}
    if not amd.typed("train.global_batch_size"):
        values["train.micro_batch_size"] = max(rows // replicas, 1)
    amd.set("per_device_batch_size", values)
    amd.agree("gradient_accumulation_steps")


def _speed(amd: AmdModule, draft: Experiment) -> None:
    policy = amd.read("remat_policy", "text", "none")
    if amd.typed("train.recompute"):
        amd.idle("remat_policy", "train.recompute is given")
    elif policy in ("none", "full"):
        amd.copy("remat_policy", "train.recompute")
    else:
        policy = "minimal_with_context" if policy == "minimal_flash" else policy  # its older name
        amd.set("remat_policy", {"train.recompute": "selective", "maxtext.remat_policy": policy})
    if amd.raw("attention") in ("cudnn_flash_te", "autoselected"):
        amd.idle("attention", "the run picks the best kernel that fits")
    if not draft.model.moe:
        amd.idle("sparse_matmul capacity_factor", "this model has no experts")
    elif amd.read("capacity_factor", "float", -1) <= 0 or amd.on("sparse_matmul"):
        amd.idle("capacity_factor", "no token is dropped with this value, or with sparse_matmul")
    elif "sparse_matmul" not in amd.given:  # it is off in the trainer preset
        amd.set(
            "capacity_factor",
            {"maxtext.capacity_factor": amd.raw("capacity_factor"), "maxtext.sparse_matmul": False},
        )


def _reports(amd: AmdModule, draft: Experiment) -> None:
    skipped = amd.read("skip_first_n_steps_for_profiler", "int", 3)
    if amd.raw("profiler") and skipped < draft.train.steps:
        amd.set("profiler", {"profile.start_step": skipped + 1})
        amd.agree("skip_first_n_steps_for_profiler")
    else:
        amd.require("profiler", "xplane nsys", "expected xplane, nsys or nothing")
        amd.idle("skip_first_n_steps_for_profiler profiler_steps", "no step of this run is traced")
    if amd.read("eval_interval", "int", -1) < 1:
        amd.set("eval_interval", {"eval.steps": 0})
        amd.idle("eval_steps", "eval_interval is off")
    amd.copy("max_num_checkpoints_to_keep", "checkpoint.keep")


MAXTEXT = Framework("maxtext", _DEFAULTS, _RENAMED, _IDLE, _LACKING, _rules)
