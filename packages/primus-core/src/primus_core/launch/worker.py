"""One rank of a run: `python -m primus_core.launch.worker PLAN [RENDEZVOUS_FILE]`."""

import faulthandler
import os
import sys
import traceback
from pathlib import Path

from primus_core.backend.plan import Plan
from primus_core.backend.registry import require_backend
from primus_core.errors import PrimusError
from primus_core.launch.local import die_with_parent
from primus_core.patches.apply import AppliedPatches
from primus_core.run.events import append_event
from primus_core.run.folder import rank_log
from primus_core.run.worker_run import Run


def main(plan_file: str, rendezvous_file: str | None = None) -> int:
    die_with_parent()
    plan = Plan.model_validate_json(Path(plan_file).read_text())
    rank = int(os.environ["RANK"])
    _send_output_to(rank_log(plan.output, rank))
    append_event(plan.output, "rank_started", rank=rank, pid=os.getpid())
    try:
        backend = require_backend(plan.backend)
        run = Run(
            plan, rank, int(os.environ["WORLD_SIZE"]), Path(rendezvous_file) if rendezvous_file else None
        )
        patches = AppliedPatches([patch for patch in backend.patches() if plan.patches[patch.id] is None])
        backend.train(run)
    except (Exception, SystemExit) as error:  # noqa: BLE001  (reported as the run's cause)
        traceback.print_exc()
        known = isinstance(error, PrimusError)
        code = error.exit_code if isinstance(error, PrimusError) else 1
        cause = str(error) if known else f"{type(error).__name__}: {error}"
        append_event(plan.output, "rank_ended", rank=rank, exit_code=code, cause=cause)
        return code
    append_event(plan.output, "rank_ended", rank=rank, exit_code=0, never_called=patches.never_called())
    return 0


def _send_output_to(path: Path) -> None:
    """By descriptor, so that what compiled libraries print goes there too."""
    with path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(2)


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    if status:
        # An orderly exit would wait in collectives for ranks that will never come.
        os._exit(status)
