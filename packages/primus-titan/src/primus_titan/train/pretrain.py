"""One rank's part in a run."""

from functools import reduce
from typing import Any

import torch
from torchtitan.config import JobConfig
from torchtitan.tools.logging import init_logger

from primus_core.backend import ConfigError
from primus_core.pytorch import require_device, score_reference
from primus_core.training import Run
from primus_kernels.layers.frozen import ReferenceModel
from primus_titan.train.trainer import PrimusTrainer


def train(run: Run) -> None:
    require_device(run)
    init_logger()
    score_reference(run, ReferenceModel)
    trainer = PrimusTrainer(_job_config(run.plan.native), run)
    if run.reference:
        torch.distributed.barrier()  # each rank reads the others' scores
    trainer.train()
    trainer.close()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def _job_config(native: dict[str, Any]) -> JobConfig:
    config = JobConfig()
    backend = native.get("compile.backend", config.compile.backend)
    if native.get("compile.enable") and backend not in (known := torch.compiler.list_backends(())):
        raise ConfigError(f"titan.compile.backend: expected one of {', '.join(known)}; got {backend!r}")
    for key, value in native.items():
        *sections, name = key.split(".")
        section = reduce(getattr, sections, config)
        if not hasattr(section, name):
            raise ConfigError(f"this version of TorchTitan has no setting {key}")
        setattr(section, name, value)
    return config
