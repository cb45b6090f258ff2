"""`--measure`: how fast the real layers run against the roofline, from two short runs of fewer layers."""

import hashlib
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from primus_core.backends.protocol import Backend
from primus_core.backends.registry import versions
from primus_core.cluster.machine import find_machine
from primus_core.config.experiment import Experiment
from primus_core.errors import ConfigError, PrimusError
from primus_core.events import read_events
from primus_core.files import cache_root, write_whole
from primus_core.hardware import hardware_for_card
from primus_core.loading.writer import to_yaml
from primus_core.projection.job import ProjectedJob
from primus_core.projection.memory import fits
from primus_core.projection.performance import project_step
from primus_core.projection.roofline import Pace
from primus_core.projection.search import changed

_FORMAT_VERSION = 1
_WARMUP_STEPS, _TIMED_STEPS = 3, 7
_MICRO_BATCHES, _MOST_LAYERS = 4, 16
_FREE_LINKS = {"link_gb_s": math.inf, "network_gb_s": math.inf, "link_latency_us": 0, "network_latency_us": 0}


def measured(job: ProjectedJob, backend: Backend) -> ProjectedJob:
    """The job at its layers' real pace."""
    seconds = time_cuts(job, backend)
    if min(pace := pace_of(job, seconds)) <= 0:
        for layers in seconds:
            _file(_cut(job, layers), backend).unlink()
        (few, short), (more, long) = seconds.items()
        raise PrimusError(
            f"--measure: steps of {short:.3g} s with {few} layers and {long:.3g} s with {more} do not tell a layer's "
            "time. Try again with the GPU idle, or with a larger train.micro_batch_size."
        )
    return replace(job, pace=pace)


def time_cuts(job: ProjectedJob, backend: Backend) -> dict[int, float]:
    """A step's seconds at two numbers of layers, which tell the layers from the two ends."""
    model = job.experiment.model
    period = math.lcm(len(model.mixers), model.moe.every if model.moe else 1)
    dense, few = model.moe.dense_layers if model.moe else 0, max(period, 2)
    # The timings' noise grows with every layer beyond the second cut, so that one is as deep as it can be.
    most = min(math.ceil(model.num_layers / job.experiment.parallel.pipeline), _MOST_LAYERS)
    least = dense + 2 * few
    depths = [n for n in range(most, least, -1) if (n - dense) % period == 0 and fits(_cut(job, n))] + [least]
    deep = next((n for n in depths if _file(_cut(job, n), backend).exists()), depths[0])
    return {layers: _seconds(_cut(job, layers), backend) for layers in (dense + few, deep)}


def pace_of(job: ProjectedJob, seconds: dict[int, float]) -> Pace:
    """A projected time is linear in the two paces, so each cut gives one equation."""
    short, long = seconds.values()
    (rest, a, b), (rest_long, c, d) = (_terms(_cut(job, layers)) for layers in seconds)
    layers = (d * (short - rest) - b * (long - rest_long)) / (a * d - b * c)
    return Pace(layers, (short - rest - a * layers) / b)


def _terms(cut: ProjectedJob) -> tuple[float, float, float]:
    """Seconds that no pace changes, and seconds for each unit of the layers' pace and of the ends'."""
    rest, layers, ends = (
        project_step(replace(cut, pace=Pace(*pace))).total for pace in ((0, 0), (1, 0), (0, 1))
    )
    return rest, layers - rest, ends - rest


def _cut(job: ProjectedJob, layers: int) -> ProjectedJob:
    """One pipeline stage's ranks with this many layers, of which one rank runs."""
    values, layout = job.experiment.to_dict(), job.layout
    ranks = layout.world_size // job.experiment.parallel.pipeline
    values["model"] |= {
        "num_layers": layers,
        "from": None,
        "init": "portable" if job.experiment.lora else "native",
    }
    if values["model"]["moe"]:
        values["model"]["moe"]["force_balance"] = True
    values["train"] |= {
        "task": "pretrain",
        "steps": _WARMUP_STEPS + _TIMED_STEPS,
        "epochs": None,
        "micro_batch_size": layout.micro_batch_size,
        "global_batch_size": layout.data_parallel
        * layout.micro_batch_size
        * min(layout.micro_batches, _MICRO_BATCHES),
    }
    values["parallel"] |= {"pipeline": 1, "virtual_stages": 1, "schedule": "1f1b"}
    native = {
        key: value for key, value in job.experiment.native.items() if key not in job.engine.partition_keys
    }
    cut = Experiment.from_dict(
        {section: values[section] for section in ("backend", "plugins", "model", "train", "lora", "parallel")}
        | {
            "data": {"mock": True, "seq_length": job.experiment.data.seq_length},
            "optimizer": {
                "name": job.experiment.optimizer.name,
                "clip_grad": job.experiment.optimizer.clip_grad,
            },
            "checkpoint": {"enabled": False},
            "eval": {"steps": 0},
            "launch": {
                "processes": ranks,
                "device": job.experiment.launch.device,
                "only_rank": 0 if ranks > 1 else None,
            },
            job.experiment.backend: native,
        }
    )
    timed = ProjectedJob.of(cut, ranks, job.hardware.model_copy(update=_FREE_LINKS))
    # The cut may lack what keeps the job out of CUDA graphs, which would hide the host's time.
    if timed.share.cuda_graphs and not job.share.cuda_graphs:
        return replace(timed, experiment=changed(cut, {"train.cuda_graphs": False}))
    return timed


def _file(cut: ProjectedJob, backend: Backend) -> Path:
    subject = [_FORMAT_VERSION, cut.experiment.to_dict(), cut.hardware.card, versions(backend)]
    digest = hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()
    return cache_root() / "measured" / f"{digest[:32]}.json"


def _seconds(cut: ProjectedJob, backend: Backend) -> float:
    file = _file(cut, backend)
    if not file.exists():
        found = {"version": _FORMAT_VERSION, "card": cut.hardware.card, "step_seconds": _run(cut, backend)}
        write_whole(file, json.dumps(found))
    return float(statistics.median(json.loads(file.read_text())["step_seconds"]))


def _run(cut: ProjectedJob, backend: Backend) -> list[float]:
    name, card = find_machine(cut.experiment).name, cut.hardware.card
    known = hardware_for_card(name)
    if card != (known.card if known else name):
        raise ConfigError(
            f"--measure: nothing is saved for this model on {card}, and this machine has {name}. "
            "Run it once on that card, or name this one with --hardware."
        )
    cut.check(backend)
    print(f"Timing {cut.experiment.model.num_layers} layers on {name}...", file=sys.stderr, flush=True)
    scratch = Path(tempfile.mkdtemp(prefix="primus-measure-"))
    (scratch / "cut.yaml").write_text(to_yaml(cut.experiment))
    command = [sys.executable, "-P", "-m", "primus_core", "train", "cut.yaml", "output=run"]
    done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
    if done.returncode:
        raise PrimusError(f"--measure: the timing run in {scratch} failed.\n{done.stderr.strip()}")
    steps = [event["seconds"] for event in read_events(scratch / "run") if event["kind"] == "step"]
    shutil.rmtree(scratch)
    return steps[_WARMUP_STEPS:]
