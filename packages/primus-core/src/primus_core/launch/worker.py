"""One rank of a run: `python -m primus_core.launch.worker PLAN [RENDEZVOUS_FILE]`."""

import ctypes
import faulthandler
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from primus_core.backends.registry import require_backend
from primus_core.config.plugins import load_plugins
from primus_core.config.secrets import make_private, redact, withheld
from primus_core.errors import PrimusError
from primus_core.events import append_event
from primus_core.launch.folder import rank_log
from primus_core.launch.local import LAUNCHER, die_with_parent
from primus_core.launch.ranks import DUMP_SIGNAL, stack_log
from primus_core.patches.apply import AppliedPatches
from primus_core.plan import Plan
from primus_core.worker.run import Run

# torch's CPU allocator and XLA have no exception class for it.
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "RESOURCE_EXHAUSTED", "error: out of memory")


def main(plan_file: str, rendezvous_file: str | None = None) -> int:
    die_with_parent()
    plan = Plan.model_validate_json(Path(plan_file).read_text())
    if plan.only_rank is not None:
        os.environ |= {"RANK": str(plan.only_rank), "WORLD_SIZE": str(plan.layout.world_size)}
    rank = int(os.environ["RANK"])
    # What an engine prints cannot be filtered, and may hold its environment.
    if private := withheld(plan.env, os.environ):
        make_private(rank_log(plan.output, rank))
    _send_output_to(rank_log(plan.output, rank), stack_log(plan.output, rank))
    launcher = int(os.environ.get(LAUNCHER, "0"))
    try:
        # Until the engine takes SIGTERM over. A rank that torchrun ends must not look like the one that died.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit("ended by SIGTERM"))
        append_event(plan.output, "rank_started", rank=rank, pid=os.getpid(), launcher=launcher)
        load_plugins(plan.experiment["plugins"])
        backend = require_backend(plan.backend)
        run = Run(
            plan, rank, int(os.environ["WORLD_SIZE"]), Path(rendezvous_file) if rendezvous_file else None
        )
        patches = AppliedPatches([patch for patch in backend.patches() if plan.patches[patch.id] is None])
        backend.train(run)
    except BaseException as error:  # noqa: BLE001  (reported as the run's cause)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        traceback.print_exc()
        known = isinstance(error, PrimusError)
        code = error.exit_code if isinstance(error, PrimusError) else 1
        cause = redact(str(error) if known else f"{type(error).__name__}: {error}", private)
        reason = "refused" if known else "memory" if _out_of_memory(error) else "crashed"
        _flush()
        append_event(plan.output, "rank_ended", rank=rank, exit_code=code, cause=cause, reason=reason)
        return code
    append_event(plan.output, "rank_ended", rank=rank, exit_code=0, never_called=patches.never_called())
    return 0


def _send_output_to(log: Path, stacks: Path) -> None:
    """By descriptor, so that what compiled libraries print goes there too."""
    with log.open("ab") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    faulthandler.enable(2)
    stacks.parent.mkdir(exist_ok=True)
    # faulthandler needs no interpreter lock, so it answers from inside a stuck collective too.
    faulthandler.register(DUMP_SIGNAL, os.open(stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))


def _out_of_memory(error: BaseException) -> bool:
    return type(error).__name__.endswith("MemoryError") or any(sign in str(error) for sign in _OUT_OF_MEMORY)


def _flush() -> None:
    """What an orderly exit would have written."""
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
    if (coverage := sys.modules.get("coverage")) and (measuring := coverage.Coverage.current()):
        measuring.save()


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    if status:
        # The launcher ends all ranks together. Leaving first would have the others fail for want of this one.
        time.sleep(120)
        os._exit(status)
    if os.environ.get("PRIMUS_EXIT_FAST") == "1":
        _flush()
        os._exit(0)
