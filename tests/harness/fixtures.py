"""Fixtures for running Primus as a user would."""

import json
import os
import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from harness.warm import WarmEngine
from primus_core import read_events
from primus_core.cli import main
from primus_core.launch import local

# Small enough for a step to take milliseconds, with clipping, decay, warm-up and accumulation all at work.
SMALL = """
model: {preset: tiny, num_layers: 2, hidden_size: 32, ffn_hidden_size: 48, vocab_size: 300, init_std: 0.1}
data: {seq_length: 16}
train: {steps: 10, global_batch_size: 8, micro_batch_size: 2, precision: fp32}
optimizer: {lr: 1e-2, min_lr: 1e-3, warmup_steps: 3, weight_decay: 0.5}
eval: {steps: 2}
launch: {device: cpu}
"""
# At that size, JAX would spend most of a run optimising what it compiles.
QUICK_COMPILE = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


@dataclass
class Result:
    code: int
    out: str
    err: str
    folder: Path | None = None

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def events(self, kind):
        """Those of the last attempt in the run's folder."""
        events = read_events(self.folder)
        start = max(index for index, event in enumerate(events) if event["kind"] == "run_started")
        return [event for event in events[start:] if event["kind"] == kind]

    def column(self, field, kind="step"):
        return [event[field] for event in self.events(kind)]


@pytest.fixture(scope="session")
def warm_engine(pytestconfig):
    started = []

    @cache
    def engine(backend):
        started.append(WarmEngine(backend, JAX_COMPILATION_CACHE_DIR=str(pytestconfig.cache.mkdir("jax"))))
        return started[-1]

    yield engine
    for each in started:
        each.close()


@pytest.fixture
def workdir(tmp_path, monkeypatch, pytestconfig):
    """An empty working folder, with none of the user's own settings or caches."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("PRIMUS_", "NVTE_"))]:
        monkeypatch.delenv(name)
    # Shared between tests and between runs of them, because reading an engine's schema takes seconds.
    monkeypatch.setenv("PRIMUS_CACHE", str(pytestconfig.cache.mkdir("primus")))
    return tmp_path


@pytest.fixture
def primus(workdir, capsys):
    """Runs a `primus` command line in this process."""

    def run(command, backend=None):
        capsys.readouterr()
        code = main(shlex.split(command) if isinstance(command, str) else command, backend=backend)
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def train(primus, workdir, warm_engine, monkeypatch):
    """Trains `small.yaml` with overrides, on the real engine. Fails the test unless the exit code is `code`."""
    (workdir / "small.yaml").write_text(SMALL)
    monkeypatch.setenv("XLA_FLAGS", QUICK_COMPILE)
    cold = local.start_workers

    def start(plan, *rest):
        # Muon's patch must come before Megatron is imported.
        warm = plan.machine.device == "cpu" and plan.experiment["optimizer"]["name"] != "muon"
        return (warm_engine(plan.backend).start_workers if warm else cold)(plan, *rest)

    monkeypatch.setattr(local, "start_workers", start)

    def run(overrides="", *, output=None, code=0, backend="megatron", file="small.yaml"):
        backend = next(iter(re.findall(r"(?:^|\s)backend=(\w+)", overrides)), backend)
        folder = workdir / (output or f"run{len(list(workdir.glob('run*')))}")
        result = primus(f"train {file} --output {shlex.quote(str(folder))} {overrides}", backend)
        result.folder = folder
        logs = "".join(path.read_text()[-3000:] for path in folder.glob("logs/rank-*.log"))
        assert result.code == code, result.err + logs
        return result

    return run


@pytest.fixture(scope="module")
def _baselines():
    return {}


@pytest.fixture
def baseline(train, _baselines):
    """As `train`, for a run that reads no file and is only compared with. A module trains each one once."""

    def run(overrides):
        if overrides not in _baselines:
            _baselines[overrides] = train(overrides)
        return _baselines[overrides]

    return run
