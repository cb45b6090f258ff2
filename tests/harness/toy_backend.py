"""An engine of one weight, for testing launchers: real gloo ranks that start quickly and fail on request.

TOY_FAULT is `ACTION RANK STEP`, and happens once in each run folder unless TOY_ALWAYS is set.
"""

import atexit
import os
import signal
import time

from primus_core.backend import Translation


class Toy:
    name = "toy"
    packages = ("primus-toy", "numpy")
    aliases = ()
    nested = False

    def schema(self):
        return []

    def patches(self):
        return []

    def plan(self, request):
        node, *delay = os.environ.get("TOY_SLOW_START", "none").split()
        if node == os.environ.get("NODE_RANK"):
            _prepare(*delay)
        return Translation({}, start=request.experiment.env.get("TOY_START", "torchrun"))

    def train(self, run):
        ranks, resume, stop = int(os.environ["WORLD_SIZE"]), run.plan.resume, []
        total = _connect(run, ranks) if ranks > 1 else lambda value: value
        signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        weight = float((resume.path / "weight").read_text()) if resume else 1.0
        print("TOY_TEXT is", os.environ.get("TOY_TEXT"))
        run.start_clock()
        for step in range(resume.step + 1 if resume else 1, run.experiment.train.steps + 1):
            _misbehave(run, step, stop)
            weight *= 1 - total(run.rank + step) / 100
            time.sleep(float(os.environ.get("TOY_SECONDS", "0")))
            run.step(step, loss=weight, grad_norm=1.0, lr=run.experiment.optimizer.lr, peak_memory=2**30)
            stopping = total(len(stop))
            if stopping or step % 2 == 0:
                path = run.plan.output / "checkpoints" / str(step)
                if run.rank == ranks - 1:
                    path.mkdir(parents=True, exist_ok=True)
                    (path / "weight").write_text(repr(weight))
                run.saved(step, path)
                total(0)
            if stopping:
                return


def losses(steps, ranks):
    """What an unbroken run gives."""
    found = [1.0]
    for step in range(1, steps + 1):
        found.append(found[-1] * (1 - sum(rank + step for rank in range(ranks)) / 100))
    return found[1:]


def _prepare(state, seconds):
    """As a launcher that downloads, or one whose download has stalled."""
    end = time.monotonic() + float(seconds)
    while time.monotonic() < end:
        os.urandom(2**16)
        time.sleep(0.01 if state == "working" else float(seconds))


def _connect(run, ranks):
    import torch
    import torch.distributed as dist

    store = dist.FileStore(str(run.rendezvous_file), ranks) if run.rendezvous_file else None
    dist.init_process_group("gloo", store=store, rank=run.rank, world_size=ranks)

    def total(value):
        tensor = torch.tensor(value)
        dist.all_reduce(tensor)
        return int(tensor)

    return total


def _misbehave(run, step, stop):
    action, *when = os.environ.get("TOY_FAULT", "none").split()
    done = run.plan.output / "fault"
    if when != [str(run.rank), str(step)] or (done.exists() and "TOY_ALWAYS" not in os.environ):
        return
    done.touch()
    match action:
        case "wait":
            while not stop:
                time.sleep(0.02)
        case "hang":
            _stuck_here()
        case "raise":
            raise ValueError("Connection closed by peer, or so this message says")
        case "quote":
            raise ValueError(f"cannot reach {os.environ['TOY_TEXT']!r}")
        case "exhaust":
            bytearray(2**60)
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "crash_at_exit":
            atexit.register(os.kill, os.getpid(), signal.SIGKILL)


def _stuck_here():
    while True:
        time.sleep(1)


BACKEND = Toy()
