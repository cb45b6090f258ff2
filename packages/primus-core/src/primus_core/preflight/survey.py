"""All the checks of all the nodes."""

import os
import platform
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from primus_core.backends.registry import find_backend, versions
from primus_core.cluster.launcher import Launcher
from primus_core.cluster.machine import find_machine
from primus_core.config.experiment import Experiment
from primus_core.errors import PrimusError
from primus_core.launch.environment import RDMA_DEVICES, worker_environment
from primus_core.plan import Machine
from primus_core.preflight import gpus, network, peers
from primus_core.preflight.check import Check
from primus_core.preflight.experiment import check_experiment
from primus_core.preflight.host import check_host
from primus_core.probes.start import measure


def survey(experiment: Experiment, launcher: Launcher, *, with_file: bool, timed: bool) -> list[Check]:
    """Every node of the job calls this, and all get the same answer."""
    facts = _versions(experiment)
    try:
        machine = find_machine(experiment)
        own = [gpus.check_count(machine, experiment.launch.processes, experiment.launch.device)]
    except PrimusError as error:
        machine, own = Machine("cpu"), [Check("gpus", "fail", str(error), "Check the driver and the cards.")]
    own += _own_checks(experiment, machine, launcher, facts)
    own += check_experiment(experiment, machine) if with_file else []
    name = os.environ.get("SLURMD_NODENAME") or platform.node()
    notes = [{"name": name, "facts": facts, "checks": [asdict(check) for check in own]}]
    # A node that is short of GPUs still takes its place, so that the others can tell of it.
    each = experiment.launch.processes or machine.gpus or 1
    probes = peers.choose_probes(bool(machine.gpus), each, launcher.count) if timed else {}
    if not (probes or launcher.count > 1):
        return _checks(notes)
    try:
        ranks = measure(experiment, machine, launcher, each, list(probes.values()), notes[0])
    except PrimusError as error:
        if launcher.count == 1 and find_spec("torch") is None:
            return [*_checks(notes), Check("rates", "warn", str(error), "Install it, or pass --quick.")]
        remedy = "Start every node with as many GPUs, and open MASTER_PORT on node 0."
        return [*_checks(notes), Check("rates", "fail", str(error), remedy)]
    notes = [rank["note"] for rank in ranks[::each]]
    checks, names = _checks(notes), _names(notes)
    for index, (title, probe) in enumerate(probes.items()):
        timings = [(names[number // each], rank["timings"][index]) for number, rank in enumerate(ranks)]
        checks += peers.check_rate(title, probe, timings, gpu=machine.gpus > 0)
    return checks


def _own_checks(
    experiment: Experiment, machine: Machine, launcher: Launcher, facts: dict[str, str]
) -> Iterator[Check]:
    """Adds what it learns of the GPUs to `facts`."""
    try:
        if cards := gpus.list_gpus(machine):
            facts |= {"driver": cards[0].driver, "GPUs": f"{machine.gpus} x {machine.name}"}
            yield from gpus.check_gpus(cards, gpus.count_numa_nodes())
    except PrimusError as error:
        yield Check("gpu details", "warn", str(error), "Install the vendor's management library.")
    yield from check_host(machine.gpus, launcher.count)
    env = os.environ | worker_environment(experiment, machine, 1, {})
    yield from network.check_interfaces(env)
    yield from network.check_rdma(
        RDMA_DEVICES, Path("/dev/infiniband"), env, needed=launcher.count > 1 and machine.gpus > 0
    )
    if launcher.count > 1:
        yield network.check_route(launcher)


def _versions(experiment: Experiment) -> dict[str, str]:
    backend = find_backend(experiment.backend)
    found = versions(backend) if backend else {"primus-core": metadata.version("primus-core")}
    return {"python": platform.python_version()} | found


def _names(notes: list[dict[str, Any]]) -> list[str]:
    names = [note["name"] for note in notes]
    return names if len(set(names)) == len(names) else [f"{name}/{index}" for index, name in enumerate(names)]


def _checks(notes: list[dict[str, Any]]) -> list[Check]:
    nodes = dict(zip(_names(notes), notes, strict=True))
    own = [replace(Check(**check), node=name) for name, note in nodes.items() for check in note["checks"]]
    return [*own, *peers.check_alike({name: note["facts"] for name, note in nodes.items()})]
