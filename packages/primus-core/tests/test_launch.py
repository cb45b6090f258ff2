"""The launcher, with real processes, signals and torchrun."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from harness.commands import curve, events, wait_for
from harness.fixtures import SMALL
from harness.tiers import slow
from harness.toy_backend import losses

pytestmark = pytest.mark.e2e

ONE = "train toy.yaml --output run"
TWO = f"{ONE} --launch.processes 2"
MEGATRON = "train small.yaml --backend megatron --launch.processes 2 --train.steps 60 --eval.steps 0"


def at_fault(command):
    command.until(Path("run/fault").exists)
    return command


def pid_of(rank):
    return [event["pid"] for event in events("rank_started") if event["rank"] == rank][-1]


@pytest.mark.slow
def test_ctrl_c_saves_and_two_ranks_resume(cli):
    first = at_fault(cli(TWO, TOY_FAULT="wait 0 3"))
    assert "another run is using run" in cli(TWO).ends(2).err
    first.process.send_signal(signal.SIGINT)
    assert "to resume from step 3" in first.ends(130).out
    assert not cli.left_behind()
    assert "Resuming from step 3" in cli(TWO).ends().out
    assert [event["loss"] for event in events("step")] == losses(6, ranks=2)
    assert [event["status"] for event in events("run_ended")] == ["interrupted", "ok"]
    assert not cli.left_behind()


@pytest.mark.nightly
def test_megatron_resumes_exactly_after_ctrl_c(cli, train):
    Path("small.yaml").write_text(SMALL)
    first = cli(f"{MEGATRON} --output run")
    first.until(lambda: events("step"))
    first.process.send_signal(signal.SIGINT)
    first.ends(130)
    assert not cli.left_behind()
    assert events("checkpoint")[-1]["step"] == events("step")[-1]["step"] < 60
    same = MEGATRON.partition("megatron")[2]
    train(same, output="run")
    assert curve() == train(same, output="unbroken").column("loss")


def test_a_second_ctrl_c_stops_at_once(cli):
    run = at_fault(cli(ONE, TOY_FAULT="hang 0 4"))
    run.process.send_signal(signal.SIGINT)
    run.until(lambda: events("stop_requested"))
    time.sleep(0.6)  # any sooner, and it counts as an echo of the first
    run.process.send_signal(signal.SIGINT)
    run.ends(130)
    assert events("checkpoint")[-1]["step"] == 2
    assert not cli.left_behind()


@pytest.mark.slow
def test_a_killed_rank_is_named_rather_than_the_peer_that_lost_it(cli):
    run = at_fault(cli(TWO, TOY_FAULT="hang 1 3"))
    os.kill(pid_of(1), signal.SIGKILL)
    assert "training failed: rank 1 died" in run.ends(1).err
    assert not cli.left_behind()


@pytest.mark.nightly
def test_killing_the_launcher_ends_every_process_and_frees_the_folder(cli):
    run = at_fault(cli(TWO, TOY_FAULT="hang 1 3"))
    assert len(cli.left_behind()) == 4  # the launcher, torchrun and two ranks
    run.process.kill()
    wait_for(lambda: not cli.left_behind(), 60)
    assert "Resuming from step 2" in cli(ONE).ends().out


@pytest.mark.nightly
def test_a_rank_that_raises_gives_its_cause(cli):
    run = cli(TWO, TOY_FAULT="raise 1 3").ends(1)
    assert "training failed: rank 1: ValueError: Connection closed by peer" in run.err
    assert "Traceback" not in run.err
    assert "Traceback" in Path("run/logs/rank-1.log").read_text()
    assert not cli.left_behind()


@pytest.mark.nightly
def test_a_crash_in_teardown_is_a_warning(cli):
    run = cli(TWO, TOY_FAULT="crash_at_exit 0 1").ends()
    assert "after training had finished" in run.out
    assert events("run_ended")[0]["status"] == "ok"


def test_exit_fast_skips_teardown_and_keeps_output_and_coverage(cli):
    coverage = pytest.importorskip("coverage")
    Path("rc").write_text(
        f"[run]\nparallel = true\ndata_file = {Path.cwd()}/data\ninclude = */toy_backend.py\n"
    )
    measured = {"COVERAGE_PROCESS_START": "rc", "COVERAGE_FILE": "data"}
    cli.env.pop("COVERAGE_PROCESS_CONFIG", None)
    run = cli(ONE, TOY_FAULT="crash_at_exit 0 1", TOY_TEXT="kept", PRIMUS_EXIT_FAST=1, **measured).ends()
    assert "after training had finished" not in run.out
    assert "TOY_TEXT is kept" in Path("run/logs/rank-0.log").read_text()
    data = coverage.CoverageData(str(next(Path().glob(f"data.*{pid_of(0)}.*"))))
    data.read()
    source = Path("site/toy_backend.py").resolve()
    assert "run.saved(step, path)" in {
        source.read_text().split("\n")[n - 1].strip() for n in data.lines(str(source))
    }


@pytest.mark.nightly
def test_a_hang_dumps_every_stack_and_restarts(cli):
    run = cli(f"{TWO} --launch.hang_timeout 5 --launch.restarts 1", TOY_FAULT="hang 1 4").ends()
    assert "the ranks hung after step 3" in run.err
    assert "_stuck_here" in Path("run/logs/stacks/rank-1.log").read_text()
    assert "all_reduce" in Path("run/logs/stacks/rank-0.log").read_text()
    assert curve() == losses(6, ranks=2)


@pytest.mark.parametrize(("fault", "attempts", "reason"), [slow("die", 3, "died"), ("exhaust", 1, "memory")])
def test_restarts_are_counted_and_not_spent_on_what_would_fail_again(cli, fault, attempts, reason):
    cli(f"{ONE} --launch.restarts 2", TOY_FAULT=f"{fault} 0 3", TOY_ALWAYS=1).ends(1)
    assert [event["reason"] for event in events("run_ended")] == [reason] * attempts


@pytest.mark.slow
class TestTwoNodes:
    @pytest.mark.nightly
    def test_megatron_recovers_from_a_killed_rank(self, cli, train):
        same = "--train.steps 60 --eval.steps 0 --checkpoint.every 5"
        nodes = cli.nodes(f"train small.yaml --backend megatron {same} --output run --launch.restarts 1")
        nodes[0].until(lambda: events("checkpoint"))
        os.kill(pid_of(1), signal.SIGKILL)
        assert "rank 1 was ended by signal 9" in nodes[0].ends().err
        nodes[1].ends()
        assert events("run_started")[1]["plan"]["resume"]["step"] >= 5
        assert curve() == train(f"{same} --launch.processes 2", output="unbroken").column("loss")
        assert not cli.left_behind()

    @pytest.mark.nightly
    def test_torchrun_on_each_node_restarts_and_a_signal_to_either_stops_both(self, cli):
        nodes = cli.nodes(f"{ONE} --launch.restarts 1", GPUS_PER_NODE=2, TOY_FAULT="die 3 3", TOY_SECONDS=1)
        nodes[0].until(lambda: len(events("step")) > 2)
        nodes[1].process.terminate()
        assert "rank 3 died" in nodes[0].ends(143).err
        nodes[1].ends(143)
        assert curve() == losses(6, ranks=4)[: events("checkpoint")[-1]["step"]]
        assert not cli.left_behind()

    def test_one_process_on_each_host_fails_on_both(self, cli):
        for node in cli.nodes(f"{ONE} --env.TOY_START host", GPUS_PER_NODE=4, TOY_FAULT="raise 1 3"):
            assert "rank 1: ValueError" in node.ends(1).err
        assert curve() == losses(2, ranks=2)

    @pytest.mark.nightly
    def test_a_node_that_is_missing_or_differs_is_named(self, cli):
        (alone,) = cli.nodes(f"{ONE} --launch.join_timeout 1", count=1)
        assert "node 1 did not join within 1 s" in alone.ends(1).err
        for node in cli.nodes(f"{ONE} --train.seed ${{NODE_RANK}}"):
            assert "train.seed is 1, not 0" in node.ends(2).err

    @pytest.mark.nightly
    @pytest.mark.parametrize(("late", "working"), [(0, True), (1, True), (1, False)])
    def test_a_node_that_prepares_slowly_is_awaited_while_it_works(self, cli, late, working):
        delay = f"{late} {'working' if working else 'stalled'} 12"
        first, second = cli.nodes(f"{ONE} --launch.join_timeout 5", TOY_SLOW_START=delay)
        if working:
            first.ends(), second.ends()
            assert curve() == losses(6, ranks=2)
        else:
            assert "node 1 did not join within 5 s" in first.ends(1).err

    @pytest.mark.nightly
    def test_kubeflow_trainers_variables_are_enough(self, cli):
        cli.nodes("", count=0)
        job = {
            "PET_NNODES": 2,
            "PET_NPROC_PER_NODE": "auto",
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": 29777,
        }
        for node in [cli(ONE, PET_NODE_RANK=rank, **job) for rank in range(2)]:
            node.ends()
        assert curve() == losses(6, ranks=2)

    @pytest.mark.nightly
    def test_when_the_first_node_is_lost_the_other_does_not_wait_for_ever(self, cli):
        first, second = cli.nodes(ONE, TOY_FAULT="hang 0 3")
        at_fault(first).process.kill()
        assert "launcher 0 died, or its node did" in second.ends(1).err
        assert not cli.left_behind()

    @pytest.mark.nightly
    def test_the_users_own_torchrun(self, cli):
        cli.nodes("", count=0)
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-port=29511",
            "--no-python",
        ]
        cli(ONE, under=torchrun).ends()
        assert curve() == losses(6, ranks=2)
