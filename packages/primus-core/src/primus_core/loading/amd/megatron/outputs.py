"""What a Megatron job writes: checkpoints, logs and traces."""

from pathlib import Path

from primus_core.checkpoint.store import complete_checkpoints
from primus_core.config.experiment import Experiment
from primus_core.loading.amd.job import TRAINER_PRESET, Job


def judge(job: Job, draft: Experiment) -> None:
    _checkpoints(job, draft)
    _logs(job)
    _traces(job, draft)


def _checkpoints(job: Job, draft: Experiment) -> None:
    # Megatron never deletes a checkpoint.
    job.set("save_interval", job.values_of("save_interval") | {"checkpoint.keep": 0}, status="applied")
    periodic = 0 < draft.checkpoint.every <= draft.train.steps
    if job.on("skip_save"):
        job.set("skip_save", {"checkpoint.enabled": False})
    elif job.on("disable_last_saving") and not periodic:
        job.set("disable_last_saving", {"checkpoint.enabled": False}, "no other save falls within the run")
    elif job.on("disable_last_saving"):
        job.differs("disable_last_saving", {}, "a run that saves checkpoints saves its last step too")
    if job.raw("save"):
        job.differs("save", {}, "checkpoints go to checkpoints/ in the run folder, which `output` names")
    saved = draft.output and complete_checkpoints(Path(draft.output))
    if saved and job.read("auto_continue_train", "bool") is False:
        job.differs(
            "auto_continue_train", {}, "a folder with a checkpoint is always resumed. Use a new exp_name"
        )
    for key in job.pending("no_save_* no_load_*"):
        if job.on(key):
            job.idle(key, "a checkpoint holds the whole state, and first weights come with none")
    job.agree("skip_save disable_last_saving save auto_continue_train no_save_* no_load_*")
    job.idle("ckpt_format auto_detect_ckpt_format", "checkpoints are torch_dist, which resumes on any layout")


def _logs(job: Job) -> None:
    if job.on("disable_wandb"):
        job.idle("wandb_*", "disable_wandb is on")
    elif job.raw("wandb_project"):
        job.copy("wandb_project", "log.wandb")
        for key, name in (("entity", "ENTITY"), ("exp_name", "NAME"), ("save_dir", "DIR")):
            job.copy(f"wandb_{key}", f"env.WANDB_{name}")
    elif job.given["disable_wandb"].where != TRAINER_PRESET:
        job.refuse("disable_wandb", "name the project in wandb_project")
    job.idle("wandb_*", "no project is named")
    job.agree("disable_wandb")
    if job.read("disable_tensorboard", "bool") is not None:
        job.set("disable_tensorboard", {"log.tensorboard": not job.on("disable_tensorboard")})
    job.agree("disable_tensorboard")
    job.idle("tensorboard_* log_*_to_tensorboard log_throughput", "the run folder has every step's figures")


def _traces(job: Job, draft: Experiment) -> None:
    taken = job.read("profile_step_start", "int", 10)  # Megatron counts the steps already taken
    if job.on("profile") and taken < draft.train.steps:
        steps = job.read("profile_step_end", "int", 12) - taken
        job.set("profile", {"profile.start_step": taken + 1, "profile.steps": steps})
        job.agree("profile_step_*")
    job.copy("nvtx_ranges", "profile.nvtx")
    job.copy("record_memory_history", "profile.memory")
    if job.on("profile"):
        job.idle("profile", "the run ends before profile_step_start")
    job.agree("profile")
    job.idle(
        "profile_* use_pytorch_profiler use_nsys_profiler record_shapes pytorch_profiler_* memory_snapshot_path",
        "a trace is taken by PyTorch's profiler, as the keys under `profile` ask",
    )
