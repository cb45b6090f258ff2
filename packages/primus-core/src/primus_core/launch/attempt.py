"""One attempt at a run, from starting the ranks to `run_ended`."""

import platform
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from primus_core.backends.protocol import Backend
from primus_core.backends.registry import versions
from primus_core.cluster.launcher import Launcher
from primus_core.config.experiment import Experiment
from primus_core.config.secrets import withheld
from primus_core.data.batches import Batches
from primus_core.events import Event, EventFollower, append_event
from primus_core.files import write_whole
from primus_core.launch import local, rendezvous
from primus_core.launch.progress import Ending, Progress
from primus_core.launch.supervise import Supervisor
from primus_core.monitor.console import RunConsole
from primus_core.monitor.sinks import Sink, open_sinks
from primus_core.plan import Plan


@dataclass(frozen=True)
class Attempt:
    experiment: Experiment
    launcher: Launcher
    env: dict[str, str]
    listeners: Sequence[Sink] = ()

    def lead(
        self, plan: Plan, backend: Backend, batches: Batches, advice: list[str], may_restart: bool
    ) -> tuple[Ending, bool]:
        """Returns how it ended, and whether another attempt follows."""
        folder, console = plan.output, RunConsole(self.experiment, plan, advice)
        write_whole(rendezvous.plan_file(folder), plan.model_dump_json(indent=2))
        rendezvous.gather(folder, self.launcher, self.experiment.launch.join_timeout)
        events, progress = EventFollower(folder), self._progress(plan)
        sinks: list[Sink] = [console, *self.listeners]
        opened = ExitStack()
        opened.callback(console.close)

        def read() -> list[Event]:
            new = events.poll()
            for event in new:
                for sink in sinks:
                    sink(event)
            return new

        _announce(plan, backend, batches)
        ending, again = Ending("failed", 1, "the launcher itself failed"), False
        try:
            sinks += open_sinks(self.experiment, plan, opened)
            self._run(plan, progress, read, console.say)
            ending = progress.ending()
            unfinished = progress.saved != progress.last_step + progress.later_steps
            again = may_restart and ending.worth_restarting and unfinished and not progress.stop
            again |= ending.reason == "phase"
            trained = ending.status == "ok" and not self.experiment.eval.only
            for name in progress.never_called() if trained else []:
                append_event(folder, "patch", id=name, status="never_called", reason="no rank called it")
                append_event(folder, "note", text=f"the patch {name} was applied but never called")
            for warning in progress.warnings():
                append_event(folder, "note", text=warning)
        finally:
            with opened:
                append_event(folder, "run_ended", **asdict(ending), step=progress.step, restarting=again)
                read()
        return ending, again

    def follow(self, own: Plan) -> tuple[Ending, bool]:
        """As `lead`, for the other launchers. They run the leader's plan, and end as it says."""
        timeout = self.experiment.launch.join_timeout
        plan, events = rendezvous.join(own, self.launcher, timeout)
        unread = rendezvous.await_event(plan.output, events, "run_started", timeout)
        verdict: list[Event] = []

        def read() -> list[Event]:
            new, unread[:] = unread + events.poll(), []
            verdict.extend(event for event in new if event["kind"] == "run_ended")
            return new

        progress = self._progress(plan)
        self._run(plan, progress, read, lambda text: None)
        if not verdict and 0 not in progress.finished:
            return progress.ending(), False
        said = (verdict or rendezvous.await_event(plan.output, events, "run_ended", timeout))[0]
        return Ending(said["status"], said["exit_code"], said["cause"], said["reason"]), said["restarting"]

    def _progress(self, plan: Plan) -> Progress:
        done = plan.resume.step if plan.resume else 0
        last = done if self.experiment.eval.only else self.experiment.train.steps
        return Progress(
            plan.output, self.launcher.count, last, done, plan.total_steps - self.experiment.train.steps
        )

    def _run(
        self, plan: Plan, progress: Progress, read: Callable[[], list[Event]], say: Callable[[str], None]
    ) -> None:
        launcher, env = self.launcher, self.env | local.launcher_variables(plan, self.launcher)
        processes = local.total_processes(plan) // launcher.count
        timeout, private = self.experiment.launch.hang_timeout, withheld(plan.env, env)
        supervisor = Supervisor(progress, launcher.index, processes, timeout, read, say, private)
        with tempfile.TemporaryDirectory(prefix="primus-") as scratch:
            supervisor.watch(
                lambda: local.start_workers(plan, rendezvous.plan_file(plan.output), Path(scratch), env)
            )


def _announce(plan: Plan, backend: Backend, batches: Batches) -> None:
    append_event(
        plan.output,
        "run_started",
        versions=versions(backend) | {"python": platform.python_version()},
        hardware=asdict(plan.machine) | {"host": platform.node()},
        data={name: getattr(batches, name) for name in ("train_tokens", "train_rows", "eval_tokens")}
        | {"eval_rows": {name or "": rows for name, rows in batches.eval_rows.items()}},
        plan=plan.model_dump(mode="json"),
    )
    for patch in backend.patches():
        skipped = plan.patches[patch.id]
        status = "skipped" if skipped else "applied"
        append_event(plan.output, "patch", id=patch.id, status=status, reason=skipped or patch.reason)
    for note in (*plan.notes, *batches.notes):
        append_event(plan.output, "note", text=note)
