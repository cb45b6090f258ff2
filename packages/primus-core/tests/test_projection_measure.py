"""`project performance --measure`."""

from dataclasses import replace
from pathlib import Path

import pytest

from primus_core import load_experiment
from primus_core.backend.registry import require_backend
from primus_core.errors import PrimusError
from primus_core.projection import measure
from primus_core.projection.hardware import load_hardware
from primus_core.projection.job import Job
from primus_core.projection.performance import project_step
from primus_core.projection.roofline import Pace

LAYOUT = ["model=deepseek_v2_lite", "parallel.pipeline=3", "parallel.expert=8", "train.global_batch_size=64"]


@pytest.fixture
def job(workdir, monkeypatch):
    monkeypatch.setenv("PRIMUS_CACHE", str(workdir / "cache"))
    return Job.of(load_experiment(None, LAYOUT), 24, load_hardware("h100"))


def test_the_two_paces_are_told_apart_and_saved(job, monkeypatch):
    backend, pace = require_backend("megatron"), Pace(1.3, 0.8)
    monkeypatch.setattr(measure, "_run", lambda cut, backend: [project_step(replace(cut, pace=pace)).total])
    assert measure.measured(job, backend).pace == pytest.approx(pace)
    monkeypatch.delattr(measure, "_run")
    assert measure.measured(job, backend).pace == pytest.approx(pace)


def test_times_that_fall_with_depth_are_refused_and_not_kept(job, monkeypatch):
    monkeypatch.setattr(measure, "_run", lambda cut, backend: [1 / cut.experiment.model.num_layers])
    with pytest.raises(PrimusError, match="do not tell a layer's time"):
        measure.measured(job, require_backend("megatron"))
    assert not list(Path("cache/measured").iterdir())


@pytest.mark.e2e
@pytest.mark.slow
def test_one_rank_of_the_real_engine_is_timed(workdir):
    Path("cpu.yaml").write_text("{version: 1, base: h100, card: CPU}")
    settings = [
        "model=tiny",
        "data.seq_length=16",
        "parallel.tensor=2",
        "parallel.pipeline=2",
        "launch.device=cpu",
    ]
    job = Job.of(load_experiment(None, settings), 16, load_hardware("cpu.yaml"))
    seconds = measure._run(measure._cut(job, 1), require_backend("megatron"))
    assert len(seconds) == 7
    assert min(seconds) > 0
