"""Whether an experiment can run here: its settings, data, output and size."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from primus_core.backends.protocol import Backend
from primus_core.backends.registry import require_backend
from primus_core.checkpoint.store import complete_checkpoints
from primus_core.config.experiment import Experiment
from primus_core.config.phases import each_phase
from primus_core.data.entries import list_entries, list_eval_entries
from primus_core.errors import PrimusError
from primus_core.files import shown
from primus_core.launch.folder import choose_folder
from primus_core.launch.planning import make_request
from primus_core.model.tensors import count_parameters
from primus_core.plan import Machine, Request
from primus_core.preflight.check import Check, gib, judged
from primus_core.preflight.host import host_memory
from primus_core.projection.advice import job_on, remedy, smallest_change
from primus_core.projection.memory import project_memory

# fp32 weights and Adam's two moments.
_SAVED_BYTES = 12


def check_experiment(experiment: Experiment, machine: Machine) -> Iterator[Check]:
    folder = choose_folder(experiment)
    phases = each_phase(experiment)
    yield from dict.fromkeys(map(_data, phases))
    yield _output(experiment, folder)
    try:
        backend = require_backend(experiment.backend)
        requests = [make_request(each, backend, machine, folder) for each in phases]
        for request in requests:
            backend.plan(request)
    except PrimusError as error:
        yield Check("settings", "fail", str(error), "Mend the file, or the job's size.")
        return
    yield Check("settings", "pass", f"{backend.name} can run this on {request.layout.world_size} rank(s)")
    yield from dict.fromkeys(_fit(each, backend) for each in requests)


def _fit(request: Request, backend: Backend) -> Check:
    """Fails on the weights, gradients and optimizer, which are counted. Activations only warn."""
    job = job_on(request.experiment, request.layout, request.machine)
    if problem := job.problem():
        return Check("model fits", "warn", f"cannot be projected: {problem}", "Try a short run.")
    ranks_here = request.layout.world_size // request.experiment.launch.nodes
    room = job.hardware.usable_bytes if request.machine.memory else host_memory()[1] / ranks_here
    ranks = project_memory(job)
    state, total = max(each.state for each in ranks), max(each.total for each in ranks)
    return judged(
        "model fits",
        f"projected to need {gib(total)} of a rank's {gib(room)}, {gib(state)} of it before activations",
        remedy(job, smallest_change(job, backend))
        if request.machine.memory and total > room
        else "Use more ranks, with parallel.tensor, parallel.pipeline or parallel.shard.",
        fail=state > (request.machine.memory or room),
        warn=total > room,
    )


def _data(experiment: Experiment) -> Check:
    size, mend = 0, "Mount the data on this node, and let this user read it."
    try:
        entries = list_entries(experiment, "data.files") + list_eval_entries(experiment)
        paths = [path for entry in entries for path in entry.paths]
        for entry in entries:
            for file in list(entry.remote.values())[:1]:  # the right to list is not the right to read
                file.read(0, min(file.size, 1))
            size += sum(file.size for file in entry.remote.values())
        local = [path for entry in entries if not entry.remote for path in entry.paths]
        for path in local + [path.with_suffix(".bin") for path in local if path.suffix == ".idx"]:
            with path.open("rb") as stream:
                stream.read(1)
                size += os.fstat(stream.fileno()).st_size
    except (PrimusError, OSError) as error:
        return Check("data", "fail", str(error), mend)
    return Check("data", "pass", f"{len(paths)} file(s) readable, {gib(size)}" if paths else "needs no files")


def _output(experiment: Experiment, folder: Path) -> Check:
    existing, saving = (
        next(path for path in (folder, *folder.parents) if path.exists()),
        experiment.checkpoint,
    )
    try:
        with tempfile.TemporaryFile(dir=existing) as stream:
            stream.write(b"\0")
    except OSError as error:
        return Check(
            "output", "fail", f"cannot write in {existing}: {error.strerror}", "Choose another output."
        )
    saves = -(-experiment.train.steps // saving.every) if saving.every else 1
    # An old checkpoint goes only once the new one is whole.
    most = min(saving.keep + 1, saves) if saving.keep else saves
    more = max(most - len(complete_checkpoints(folder)), 1) if saving.enabled else 0
    need, free = more * count_parameters(experiment.model) * _SAVED_BYTES, shutil.disk_usage(existing).free
    return judged(
        "output",
        f"{shown(folder)} is writable; {more} checkpoint(s) need about {gib(need)} of {gib(free)} free",
        "Make room, lower checkpoint.keep, or choose another output.",
        fail=need > free,
        warn=need > 0.8 * free,
    )
