"""What a Megatron job writes: checkpoints, logs and traces."""

from pathlib import Path

from primus_core.checkpoint.store import complete_checkpoints
from primus_core.config.experiment import Experiment
from primus_core.loading.amd.module import TRAINER_PRESET, AmdModule


def judge(amd: AmdModule, draft: Experiment) -> None:
    _checkpoints(amd, draft)
    _logs(amd)
    _traces(amd, draft)


def _checkpoints(amd: AmdModule, draft: Experiment) -> None:
    # Megatron never deletes a checkpoint.
    amd.set("save_interval", amd.values_of("save_interval") | {"checkpoint.keep": 0}, status="applied")
    periodic = 0 < draft.checkpoint.every <= draft.train.steps
    if amd.on("skip_save"):
        amd.set("skip_save", {"checkpoint.enabled": False})
    elif amd.on("disable_last_saving") and not periodic:
        amd.set("disable_last_saving", {"checkpoint.enabled": False}, "no other save falls within the run")
    elif amd.on("disable_last_saving"):
        amd.differs("disable_last_saving", {}, "a run that saves checkpoints saves its last step too")
    if amd.raw("save"):
        amd.differs("save", {}, "checkpoints go to checkpoints/ in the run folder, which `output` names")
    saved = draft.output and complete_checkpoints(Path(draft.output))
    if saved and amd.read("auto_continue_train", "bool") is False:
        amd.differs(
            "auto_continue_train", {}, "a folder with a checkpoint is always resumed. Use a new exp_name"
        )
    for key in amd.pending("no_save_* no_load_*"):
        if amd.on(key):
            amd.idle(key, "a checkpoint holds the whole state, and initial weights come with none")
    amd.agree("skip_save disable_last_saving save auto_continue_train no_save_* no_load_*")
    amd.idle("ckpt_format auto_detect_ckpt_format", "checkpoints are torch_dist, which resumes on any layout")


def _logs(amd: AmdModule) -> None:
    if amd.on("disable_wandb"):
        amd.idle("wandb_*", "disable_wandb is on")
    elif amd.raw("wandb_project"):
        amd.copy("wandb_project", "log.wandb")
        for key, name in (("entity", "ENTITY"), ("exp_name", "NAME"), ("save_dir", "DIR")):
            amd.copy(f"wandb_{key}", f"env.WANDB_{name}")
    elif amd.given["disable_wandb"].where != TRAINER_PRESET:
        amd.refuse("disable_wandb", "name the project in wandb_project")
    amd.idle("wandb_*", "no project is named")
    amd.agree("disable_wandb")
    if amd.read("disable_tensorboard", "bool") is not None:
        amd.set("disable_tensorboard", {"log.tensorboard": not amd.on("disable_tensorboard")})
    amd.agree("disable_tensorboard")
    amd.idle("tensorboard_* log_*_to_tensorboard log_throughput", "the run folder has every step's figures")


def _traces(amd: AmdModule, draft: Experiment) -> None:
    taken = amd.read("profile_step_start", "int", 10)  # Megatron counts the steps already taken
    if amd.on("profile") and taken < draft.train.steps:
        steps = amd.read("profile_step_end", "int", 12) - taken
        amd.set("profile", {"profile.start_step": taken + 1, "profile.steps": steps})
        amd.agree("profile_step_*")
    amd.copy("nvtx_ranges", "profile.nvtx")
    amd.copy("record_memory_history", "profile.memory")
    if amd.on("profile"):
        amd.idle("profile", "the run ends before profile_step_start")
    amd.agree("profile")
    amd.idle(
        "profile_* use_pytorch_profiler use_nsys_profiler record_shapes pytorch_profiler_* memory_snapshot_path "
        "torch_profiler_* disable_profiler_activity_cpu",
        "a trace is taken by PyTorch's profiler, as the keys under `profile` ask",
    )
