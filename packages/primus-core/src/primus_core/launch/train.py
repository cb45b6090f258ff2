"""`primus train`, from the checked experiment to the exit code."""

import platform
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from primus_core.backend.plan import Plan
from primus_core.backend.protocol import Backend
from primus_core.backend.registry import versions
from primus_core.config.experiment import Experiment
from primus_core.data.batches import Batches
from primus_core.data.prepare import prepare
from primus_core.errors import ConfigError, PrimusError
from primus_core.files import shown, write_whole
from primus_core.launch import local
from primus_core.launch.machine import find_machine
from primus_core.launch.planning import make_plan
from primus_core.launch.supervise import Ending, Supervisor
from primus_core.model.hub import fetch_weights
from primus_core.model.weights import stored_weights
from primus_core.run.console import RunConsole
from primus_core.run.events import Event, EventFollower, append_event
from primus_core.run.folder import holding, record_experiment
from primus_core.run.sinks import Sink, check_sinks, open_sinks


def train(experiment: Experiment, backend: Backend, folder: Path, advice: list[str]) -> int:
    """Returns the exit code of a run that completed or was interrupted, and raises for one that failed."""
    if experiment.launch.nodes > 1:
        raise experiment.error("this launcher runs on one machine", "launch.nodes")
    check_sinks(experiment)
    machine = find_machine(experiment)
    with ExitStack() as stack:
        # An existing folder is held before its checkpoints are read, and a new one is made only when
        # there is something to run.
        if existed := folder.exists():
            stack.enter_context(holding(folder))
        plan, env, sources = make_plan(experiment, backend, machine, folder)
        if plan.resume and plan.resume.step >= experiment.train.steps:
            print(
                f"Training completed earlier: {shown(plan.resume.path)} is at step {plan.resume.step}.",
                end=" ",
            )
            print("Raise train.steps to go on, or choose a new output.")
            return 0
        prepare(sources, experiment.data.text_field)
        batches = Batches(experiment, plan.train_tokens, plan.eval_tokens, plan.eos_token)
        if experiment.model.from_ and not plan.resume:
            stored_weights(fetch_weights(experiment.model.from_), experiment.model)
        if not existed:
            stack.enter_context(holding(folder))
        record_experiment(folder, experiment)
        events = EventFollower(folder)
        _announce(plan, backend, batches)
        ending = _run(experiment, plan, backend, env, events, advice)
    if ending.status == "failed":
        raise (
            ConfigError(ending.cause)
            if ending.exit_code == 2
            else PrimusError(f"training failed: {ending.cause}")
        )
    return ending.exit_code


def _announce(plan: Plan, backend: Backend, batches: Batches) -> None:
    append_event(
        plan.output,
        "run_started",
        versions=versions(backend) | {"python": platform.python_version()},
        hardware=asdict(plan.machine) | {"host": platform.node()},
        data={"train_tokens": batches.train_tokens, "eval_tokens": batches.eval_tokens},
        plan=plan.model_dump(mode="json"),
    )
    for patch in backend.patches():
        skipped = plan.patches[patch.id]
        status = "skipped" if skipped else "applied"
        append_event(plan.output, "patch", id=patch.id, status=status, reason=skipped or patch.reason)
    for note in plan.notes:
        append_event(plan.output, "note", text=note)


def _run(
    experiment: Experiment,
    plan: Plan,
    backend: Backend,
    env: dict[str, str],
    events: EventFollower,
    advice: list[str],
) -> Ending:
    folder, console = plan.output, RunConsole(experiment, plan, advice)
    sinks: list[Sink] = [console]

    def read() -> list[Event]:
        new = events.poll()
        for event in new:
            for sink in sinks:
                sink(event)
        return new

    plan_file = folder / "logs" / "plan.json"
    write_whole(plan_file, plan.model_dump_json(indent=2))
    done = plan.resume.step if plan.resume else 0
    supervisor = Supervisor(
        folder, local.process_count(plan), experiment.train.steps, read, console.say, done
    )
    ending = Ending("failed", 1, "the launcher itself failed")
    try:
        sinks += open_sinks(experiment, plan)
        with tempfile.TemporaryDirectory(prefix="primus-") as scratch:
            ending = supervisor.watch(lambda: local.start_workers(plan, plan_file, Path(scratch), env))
        for name in supervisor.never_called() if ending.status == "ok" else []:
            append_event(folder, "patch", id=name, status="never_called", reason="no rank called it")
            append_event(folder, "note", text=f"the patch {name} was applied but never called")
        if ending.warning:
            append_event(folder, "note", text=ending.warning)
    finally:
        append_event(folder, "run_ended", status=ending.status, cause=ending.cause, step=supervisor.step)
        read()
        for sink in sinks:
            sink.close()
    return ending
