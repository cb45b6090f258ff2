"""Keys that ask for overlapped collectives, or for experts split by tensor, in either framework's files."""

from primus_core.config.experiment import Experiment
from primus_core.loading.amd.module import AmdModule


def judge(amd: AmdModule, draft: Experiment, *, tensor: str, expert: str, split: str, adapted: bool) -> None:
    """`tensor`, `expert` and `split` are the framework's names for the three."""
    parallel, whole = draft.parallel, adapted or draft.train.precision.endswith("fp8")
    if draft.backend == "maxtext":
        amd.idle(f"{tensor} {expert} {split}", "XLA schedules the collectives, and always splits the experts")
    if parallel.tensor == 1:
        amd.idle(f"{tensor} {split}", "there is one tensor-parallel rank")
    if parallel.expert == 1:
        amd.idle(expert, "there is one expert-parallel rank")
    if not draft.model.moe:
        amd.idle(split, "this model has no experts")
    for key in filter(amd.on, amd.pending(tensor) if whole else ()):
        amd.differs(key, {}, "with FP8 or LoRA, tensor parallelism's collectives do not overlap the matmuls")
    for patterns, name in ((tensor, "overlap_tensor"), (expert, "overlap_expert"), (split, "expert_tensor")):
        for key in amd.pending(patterns):
            amd.copy(key, f"parallel.{name}")
