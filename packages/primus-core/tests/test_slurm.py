"""Against a real Slurm of two nodes, which `.ci/slurm start` provides."""

import fcntl
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from harness.commands import curve, events, wait_for
from harness.toy_backend import losses

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.slow,
    pytest.mark.skipif("TEST_SLURM" not in os.environ, reason='needs Slurm: eval "$(.ci/slurm start)"'),
]

AWKWARD = "Et*1|t*2 $(touch pwned) `id` 'a' \"b\"\n#SBATCH --x ; %j"


@pytest.fixture
def cli(cli):
    home = Path(os.environ["TEST_SLURM"])
    cli.prefix = ["nsenter", f"--net=/proc/{(home / 'holder.pid').read_text().strip()}/ns/net"]
    # Both nodes are this machine.
    cli.env |= {"SLURM_CONF": str(home / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
    with (home / "tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or one worker would cancel another's job
        yield cli
        cli.start(["scancel", "--name=run"]).ends()


@pytest.mark.nightly
def test_a_job_saves_before_its_time_limit_requeues_and_ends_with_the_loss_of_an_unbroken_run(cli, train):
    same = "--train.steps 150 --eval.steps 0 --train.global_batch_size 2 --model.num_layers 1"
    submitted = cli(
        f"train small.yaml --backend megatron {same} --output run launch.mode=slurm launch.slurm.time=30"
    )
    job = re.search(r"Submitted job (\d+)", submitted.ends().out)[1]
    Path("small.yaml").rename("edited.yaml")  # the job has its own copy
    wait_for(lambda: events("step"))
    # The ranks are held while Slurm comes round to the warning, which it looks at twice a minute.
    rank = events("rank_started")[0]["pid"]
    os.kill(rank, signal.SIGSTOP)
    cli.start(["scontrol", "update", f"job={job}", "TimeLimit=5"]).ends()
    wait_for(lambda: events("stop_requested"))
    cli.start(["scontrol", "update", f"job={job}", "TimeLimit=30"]).ends()
    os.kill(rank, signal.SIGCONT)
    wait_for(lambda: len(events("run_ended")) == 2, 600)
    first, second = events("run_ended")
    assert (first["exit_code"], first["cause"][:7], second["status"]) == (75, "SIGUSR1", "ok")
    assert events("run_started")[1]["plan"]["resume"]["step"] == first["step"]
    assert curve() == train(same, output="unbroken", file="edited.yaml").column("loss")


def test_two_nodes_get_their_text_unchanged_and_the_exit_code_comes_back(cli):
    folder = "a b%j $(x)/run"
    line = "train toy.yaml launch.mode=slurm launch.nodes=2 launch.slurm.wait=true launch.slurm.cpus=2"
    cli(line, f"output={folder}", f"env.TOY_TEXT={AWKWARD}", TOY_FAULT="raise 1 5").ends(1)
    assert curve(folder) == losses(4, ranks=2)
    assert AWKWARD in Path(folder, "logs/rank-1.log").read_text()
    assert "rank 1: ValueError" in next(Path(folder).glob("logs/slurm-*.log")).read_text()
    assert not Path("pwned").exists()


@pytest.mark.nightly
def test_inside_an_allocation_a_run_takes_its_nodes(cli):
    done = cli("train toy.yaml --output run launch.mode=slurm", under=["salloc", "-J", "run", "-N2"]).ends()
    assert "Training completed" in done.out
    assert curve() == losses(6, ranks=2)


@pytest.mark.nightly
def test_srun_may_start_each_rank(cli):
    cli("train toy.yaml --output run", under=["srun", "-J", "run", "-N1", "-n2"]).ends()
    assert curve() == losses(6, ranks=2)


def test_a_task_that_is_bound_to_one_gpu_takes_it_as_its_first(cli):
    code = (
        "from primus_core import load_experiment; from primus_core.cluster import launcher; "
        "print(launcher.tasks_with_one_gpu(), "
        "launcher.find_launcher(launcher.sized(load_experiment())).local_rank)"
    )
    for gpus, expected in (("--gpus-per-task=1", ["2 0", "2 0"]), ("--gpus-per-node=2", ["0 0", "0 1"])):
        done = cli.start(
            ["srun", "-J", "run", "-N1", "--ntasks-per-node=2", gpus, sys.executable, "-c", code]
        )
        assert sorted(done.ends().out.splitlines()) == expected


def test_a_whole_node_comes_with_all_of_its_memory(cli):
    held = cli("train toy.yaml --output run launch.mode=slurm launch.slurm.options=--hold").ends()
    job = re.search(r"Submitted job (\d+)", held.out)[1]
    assert "MinMemoryNode=0 " in cli.start(["scontrol", "show", "job", job]).ends().out


@pytest.mark.nightly
def test_docker_is_given_the_jobs_own_gpu_and_its_variables_by_name(cli, workdir):
    (workdir / "docker").write_text('#!/bin/sh\necho "$@" "[$NOTE]"')
    (workdir / "docker").chmod(0o755)
    other = cli.start(["srun", "-J", "run", "-w", "other", "--gpus=1", "sh", "-c", "echo up; exec sleep 300"])
    other.until(lambda: other.out)
    job = "launch.mode=slurm launch.processes=1 launch.slurm.cpus=1 launch.slurm.exclude=localhost"
    container = "launch.container={image: own, vendor: nvidia, options: --env=NOTE=hush}"
    line = f"train toy.yaml --output run launch.device=gpu launch.slurm.wait=true {job}"
    cli(line, container, PATH=f"{workdir}:{os.environ['PATH']}").ends()
    words = next(Path("run/logs").glob("slurm-*.log")).read_text().split()
    assert {'--gpus="device=1"', "--env=NOTE"} <= set(words)
    assert [word for word in words if "hush" in word] == ["[hush]"]
    assert "hush" not in next(Path("run/logs").glob("job-*.sh")).read_text()


def test_what_slurm_refuses_is_reported(cli):
    done = cli("train toy.yaml --output run launch.mode=slurm launch.slurm.partition=none").ends(1)
    assert "invalid partition" in done.err.lower()
    assert "Slurm refused the job" in done.err


@pytest.mark.nightly
def test_preflight_reaches_every_node(cli):
    found = json.loads(cli("preflight toy.yaml --json --quick launch.mode=slurm launch.nodes=2").ends().out)
    assert [check["node"] for check in found["checks"] if check["name"] == "route"] == ["localhost", "other"]
