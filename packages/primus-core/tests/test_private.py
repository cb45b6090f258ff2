"""Private values are planted, and every output and file is searched for them."""

import json
import os
import re
import stat
from pathlib import Path

import pytest
from harness.tiers import nightly

from primus_core import load_experiment
from primus_core.bench.grid import make_cases
from primus_core.bench.menu import choose
from primus_core.config.secrets import withheld, write_private
from primus_core.config.tuning import TUNING_VARIABLES
from primus_core.events import append_event
from primus_core.launch.environment import DEFAULTS

# `literal` may stand in a file that only its owner reads, and `never` in none.
ENV = """
env:
  GITHUB_PAT: literal-pat
  PGPASSWORD: literal-password
  ALERTS: https://hooks.example.com/literal-webhook
  NCCL_PLUGIN_LICENSE: ${UNSET:literal-default}
  HF_TOKEN: never-token
  WB: ${WANDB_API_KEY}
  XLA_FLAGS: --key=${WANDB_API_KEY}
  NCCL_DEBUG: INFO
"""
JOB = """
maxtext: {hf_access_token: "${WANDB_API_KEY}"}
launch:
  mode: slurm
  slurm: {options: ["--export=ALL,SITE=literal-export"]}
  container:
    image: own
    options: [--env=A=literal-a, -e, B=literal-b, -eAPI_KEY=never-c, "--env=D=${WANDB_API_KEY}", --env=TZ=UTC]
"""
PLANTED = re.compile(r"literal-\w+|never-\w+")


@pytest.fixture(autouse=True)
def shell(workdir, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "never-from-the-shell")
    Path("base.yaml").write_text("env: {GITHUB_PAT: literal-replaced}")
    Path("job.yaml").write_text(f"extends: base.yaml{ENV}{JOB}")


def leaks(folder):
    found = {}
    for path in Path(folder).rglob("*"):
        text = f"{path.name} {path.read_bytes().decode('latin-1') if path.is_file() else ''}"
        private = stat.S_IMODE(path.stat().st_mode) == 0o600
        if words := [word for word in PLANTED.findall(text) if not (private and word.startswith("literal"))]:
            found[str(path)] = words
    return found


@pytest.mark.parametrize(
    "command",
    [
        "config show",
        "config show --json",
        "config convert",
        "config explain",
        "config explain --json",
        "config explain launch.container.options=--rm",
        "config check",
        "train --dry-run",
        "train --dry-run launch.container.runtime=apptainer launch.container.options=--env=TZ=UTC,E=literal-e",
        "train --dry-run launch.container=null launch.mode=local launch.device=cpu",
        "train --dry-run launch.container=null launch.mode=local launch.device=cpu backend=titan",
        "bench --dry-run --env.X literal-x env.Y=literal-y --sweep env.Z=literal-1,literal-2",
    ],
)
def test_no_command_prints_a_private_value(primus, command):
    done = primus(f"{command} job.yaml")
    assert done.code == 0, done.err
    assert not PLANTED.findall(done.out + done.err)


def test_references_and_tuning_variables_are_shown(primus):
    done = primus("config show job.yaml --json")
    env = done.json()["env"]
    assert (env["WB"], env["XLA_FLAGS"]) == ("${WANDB_API_KEY}", "--key=${WANDB_API_KEY}")
    assert (env["NCCL_DEBUG"], env["PGPASSWORD"]) == ("INFO", "${PGPASSWORD}")
    assert done.json()["launch"]["container"]["options"][-1] == "--env=TZ=UTC"
    assert "export the private variables: GITHUB_PAT PGPASSWORD" in done.err
    assert {each.name for each in DEFAULTS} <= TUNING_VARIABLES


@pytest.mark.parametrize(
    "text",
    [
        "env: [A=literal-a]",
        "env: A=literal-a",
        "env: {A: [literal-a]}",
        "train: {steps: '${WANDB_API_KEY}'}",
        "launch: {slurm: {options: [--export, A=literal-a]}}",
    ],
)
def test_no_error_quotes_a_private_value(primus, text):
    Path("bad.yaml").write_text(text)
    done = primus("config check bad.yaml")
    assert (done.code, "bad.yaml:1" in done.err, PLANTED.findall(done.err)) == (2, True, [])


def test_a_converted_file_keeps_its_values_for_its_owner(primus, monkeypatch):
    assert primus("config convert job.yaml --to out/new.yaml").code == 0
    assert not leaks("out")
    monkeypatch.setenv("HF_TOKEN", "never-token")
    monkeypatch.setenv("API_KEY", "never-c")
    assert load_experiment("out/new.yaml").env == load_experiment("job.yaml").env
    assert primus("config convert env.NCCL_DEBUG=INFO --to out/open.yaml").code == 0
    assert Path("out/open.yaml").stat().st_mode == Path("job.yaml").stat().st_mode


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_root_in_a_container_leaves_a_private_file_to_the_folders_owner(workdir):
    os.chown(workdir, 54321, -1)
    write_private(workdir / "file", "text")
    assert (workdir / "file").stat().st_uid == 54321


def test_a_tuning_variable_may_differ_between_nodes_without_becoming_private():
    leaders = {"NCCL_SOCKET_IFNAME": "eth0", "A": "${A}"}
    assert withheld(leaders, {"NCCL_SOCKET_IFNAME": "eth1", "A": "a"}) == {"A": "a"}


def test_a_sweep_tells_private_values_apart_and_names_none():
    first, second = make_cases([], ["env.Z=literal-1,literal-2"], [], None)
    assert (first.name, second.name) == ("env.Z=#1", "env.Z=#2")
    assert first.fingerprint != second.fingerprint
    assert make_cases([], ["env.NCCL_ALGO=Ring"], [], None)[0].name == "env.NCCL_ALGO=Ring"


def test_the_menus_preview_holds_no_private_value(capsys, monkeypatch):
    answers = iter(["p 1", ""])
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    choose("primus", None)
    out = capsys.readouterr().out
    assert ("NCCL_DEBUG: INFO" in out, PLANTED.findall(out)) == (True, [])


def test_a_report_withholds_what_an_earlier_release_stored_in_clear(primus):
    (run := Path("run")).mkdir()
    stored = load_experiment("job.yaml", ["env.XLA_FLAGS=null"]).to_dict()
    del stored["maxtext"]
    plan = {"resume": None, "layout": {"world_size": 1}, "experiment": stored}
    append_event(run, "run_started", plan=plan, versions={}, hardware={"name": "CPU"})
    append_event(run, "run_ended", status="failed", cause="refused literal-password")
    assert primus("report run").code == 0
    page = Path("report.html").read_text()
    assert "refused ${PGPASSWORD}" in page
    assert not PLANTED.findall(page)


@pytest.mark.e2e
@pytest.mark.slow
def test_a_failed_run_quotes_no_value_and_resumes_from_its_own_file(cli):
    line = "train toy.yaml --output run env.TOY_TEXT=literal-text log.wandb=offline"
    failed = cli(line, TOY_FAULT="quote 0 3", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false").ends(1)
    assert list(Path("run/wandb").glob("*/*.wandb"))
    assert "cannot reach '${TOY_TEXT}'" in failed.err
    assert not leaks("run")
    assert "Resuming from step 2" in cli("train run/experiment.yaml log.wandb=null").ends().out
    assert Path("run/logs/rank-0.log").read_text().count("TOY_TEXT is literal-text") == 2


@pytest.mark.e2e
@pytest.mark.parametrize("backend", ["megatron", "titan", nightly("maxtext")])
def test_no_file_of_a_real_run_holds_a_private_value(train, primus, backend):
    Path("own.yaml").write_text(f"extends: small.yaml{ENV}")
    settings = "train.steps=1 eval.steps=0 log.tensorboard=true env.XLA_FLAGS=null"
    run = train(settings, file="own.yaml", backend=backend, output="out/run")
    assert primus("report out/run --to out/report.html").code == 0
    assert run.column("step", "checkpoint") == [1]
    assert not leaks("out")
    assert not PLANTED.findall(run.out + run.err)
    assert json.loads(Path("out/run/logs/plan.json").read_text())["env"]["WB"] == "${WANDB_API_KEY}"
