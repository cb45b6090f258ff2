"""Real `primus` processes, for tests that signal them or need several at once."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from primus_core import read_events

TOY = """
backend: toy
data: {mock: true}
train: {steps: 6}
launch: {device: cpu}
"""
_JOB_VARIABLES = ("SLURM_", "PET_", "MASTER_", "NNODES", "NODE_RANK", "GPUS_PER_NODE", "RANK", "LOCAL_RANK")


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def events(kind, folder="run"):
    found = read_events(folder) if Path(folder, "events.jsonl").exists() else []
    return [event for event in found if event["kind"] == kind]


def curve(folder="run"):
    """The last loss recorded for each step."""
    return list({event["step"]: event["loss"] for event in events("step", folder)}.values())


def _heed_ctrl_c():
    """A shell has its background jobs ignore it, and the tests may be one."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Command:
    def __init__(self, words, env, log):
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                words, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, preexec_fn=_heed_ctrl_c
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def until(self, condition):
        def met():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, self.out + self.err
            return found

        return wait_for(met)

    def ends(self, code=0):
        assert self.process.wait(600) == code, self.out + self.err
        return self


class Commands:
    """Starts commands in a working folder that holds `toy.yaml`, with the toy backend installed."""

    def __init__(self, folder):
        self._folder, self._started = folder, []
        self.prefix = []
        site = folder / "site"
        (info := site / "primus_toy-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: primus-toy\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[primus.backends]\ntoy = toy_backend:BACKEND\n")
        shutil.copy(Path(__file__).with_name("toy_backend.py"), site)
        (folder / "toy.yaml").write_text(TOY)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_JOB_VARIABLES)}
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        self.env |= {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "TEST_OWNER": str(folder)}

    def __call__(self, line, *more, under=(), **env):
        return self.start([*under, sys.executable, "-m", "primus_core", *shlex.split(line), *more], **env)

    def start(self, words, **env):
        env = self.env | {name: str(value) for name, value in env.items()}
        self._started.append(
            Command([*self.prefix, *words], env, self._folder / f"command{len(self._started)}")
        )
        return self._started[-1]

    def nodes(self, line, count=2, **env):
        """A launcher for each node, on a private network: torch's store listens on every interface."""
        if not self.prefix:
            if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
                pytest.skip("this user may not make a network namespace")
            script = "ip link set lo up && echo up && exec sleep 900"
            holder = self.start(["unshare", "--net", "sh", "-c", script], TEST_OWNER="")
            holder.until(lambda: holder.out)
            self.prefix = ["nsenter", f"--net=/proc/{holder.process.pid}/ns/net"]
        return [self(line, NNODES=2, NODE_RANK=node, MASTER_ADDR="127.0.0.1", **env) for node in range(count)]

    def left_behind(self):
        """Every live process that descends from these commands."""
        mark, found = f"TEST_OWNER={self._folder}".encode(), []
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                found += [int(path.parent.name)] if mark in path.read_bytes().split(b"\0") else []
            except OSError:  # it has ended, or is another user's
                continue
        return found

    def close(self):
        for command in self._started:
            command.process.kill()
            command.process.wait()


@pytest.fixture
def cli(workdir):
    commands = Commands(workdir)
    yield commands
    commands.close()
