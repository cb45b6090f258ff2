"""`project performance --measure`."""

from dataclasses import replace
from pathlib import Path

import pytest

from primus_core import load_experiment
from primus_core.backends.registry import require_backend
from primus_core.errors import PrimusError
from primus_core.hardware import load_hardware
from primus_core.loading.writer import to_yaml
from primus_core.projection import measure
from primus_core.projection.job import ProjectedJob
from primus_core.projection.performance import project_step
from primus_core.projection.roofline import Pace

ROOT = Path(__file__).parents[3]
LAYOUT = ["model=deepseek_v2_lite", "parallel.pipeline=3", "parallel.expert=8", "train.global_batch_size=64"]


@pytest.fixture
def job(workdir, monkeypatch):
    monkeypatch.setenv("PRIMUS_CACHE", str(workdir / "cache"))
    return ProjectedJob.of(load_experiment(None, LAYOUT), 24, load_hardware("h100"))


def test_the_two_paces_are_told_apart_and_saved(job, monkeypatch):
    backend, pace = require_backend("megatron"), Pace(1.3, 0.8)
    monkeypatch.setattr(measure, "_run", lambda cut, backend: [project_step(replace(cut, pace=pace)).total])
    assert measure.measured(job, backend).pace == pytest.approx(pace)
    monkeypatch.delattr(measure, "_run")
    assert measure.measured(job, backend).pace == pytest.approx(pace)


@pytest.mark.parametrize(
    ("settings", "gpus", "depths"),
    [
        ("model=llama3.2_3B", 1, [2, 16]),
        ("model=llama3.2_1B parallel.pipeline=2", 2, [2, 8]),
        ("model=qwen3_30B_A3B", 1, [2, 5]),
        ("model=qwen3_5_35B_A3B parallel.expert=8", 8, [4, 16]),
        ("model=llama3.2_1B model.num_layers=3", 1, [2, 4]),
    ],
    ids=["capped", "a stage", "what fits", "whole periods", "shallow"],
)
def test_the_second_cut_is_as_deep_as_it_can_be(job, monkeypatch, settings, gpus, depths):
    monkeypatch.setattr(measure, "_run", lambda cut, backend: [1.0])
    job = ProjectedJob.of(load_experiment(None, settings.split()), gpus, job.hardware)
    assert list(measure.time_cuts(job, require_backend("megatron"))) == depths


@pytest.mark.parametrize(
    ("settings", "gpus", "graphs"),
    [
        ("model=qwen3_30B_A3B", 1, True),
        ("model=qwen3_30B_A3B train.global_batch_size=64", 1, False),
        ("model=qwen3_30B_A3B data.document_masking=true", 1, False),
        ("model=smollm2_135M parallel.pipeline=2", 2, False),
    ],
)
def test_a_cut_is_replayed_from_cuda_graphs_only_if_the_job_is(settings, gpus, graphs):
    experiment = load_experiment(None, f"{settings} data.seq_length=512 train.micro_batch_size=1".split())
    cut = measure._cut(ProjectedJob.of(experiment, gpus, load_hardware("h100")), 2)
    assert cut.share.cuda_graphs == graphs
    assert ("cuda_graphs: false" in to_yaml(cut.experiment)) != graphs


def test_times_that_a_release_saved_still_serve(job, monkeypatch):
    """A file's name depends on the versions and on every key, so another release looks for other names."""
    stored = sorted((ROOT / "tests/released/0.1-measured").iterdir(), key=Path.read_text)
    files = dict(zip((3, 5), stored, strict=True))
    monkeypatch.setattr(
        measure, "_file", lambda cut, backend: files.get(cut.experiment.model.num_layers, Path("none"))
    )
    monkeypatch.delattr(measure, "_run")
    assert measure.time_cuts(job, require_backend("megatron")) == {3: 0.3, 5: 0.5}


def test_times_that_fall_with_depth_are_refused_and_not_kept(job, monkeypatch):
    monkeypatch.setattr(measure, "_run", lambda cut, backend: [1 / cut.experiment.model.num_layers])
    with pytest.raises(PrimusError, match="do not tell a layer's time"):
        measure.measured(job, require_backend("megatron"))
    assert not list(Path("cache/measured").iterdir())


@pytest.mark.e2e
@pytest.mark.nightly
def test_one_rank_of_the_real_engine_is_timed(workdir):
    Path("cpu.yaml").write_text("{version: 1, base: h100, card: CPU}")
    settings = [
        "model=tiny",
        "data.seq_length=16",
        "parallel.tensor=2",
        "parallel.pipeline=2",
        "launch.device=cpu",
    ]
    job = ProjectedJob.of(load_experiment(None, settings), 16, load_hardware("cpu.yaml"))
    seconds = measure._run(measure._cut(job, 1), require_backend("megatron"))
    assert len(seconds) == 7
    assert min(seconds) > 0
