"""`primus bench`."""

import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness.commands import events

from primus_core import load_experiment
from primus_core.bench import shapes
from primus_core.bench.results import Result, as_csv, as_markdown
from primus_core.config.layout import lay_out
from primus_core.probes.rates import rate


def runs(folder="sweep"):
    return json.loads(Path(folder, "results.json").read_text())["runs"]


def test_a_grid_keeps_brackets_whole_and_marks_what_cannot_load(primus):
    heads = "--sweep model.num_heads=4,2 --sweep model.num_kv_heads=4,2"
    done = primus(f"bench --dry-run {heads} --sweep 'data.files=[a,b]'")
    assert done.out.count("primus train") == 3
    assert "# model.num_heads=4 model.num_kv_heads=2 data.files=[a,b]\nprimus train" in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give experiment files"),
        ("lost.yaml", "cannot read this file"),
        ("--sweep train.precision", "expected KEY=VALUE,VALUE"),
        ("--sweep train.precision=bf16,fp9", "Did you mean fp8?"),
        ("--sweep train.seed=1 --sweep train.seed=2", "given twice"),
        ("--sweep output=a,b", "a folder of its own"),
        ("train.steps=2", "nothing is left to time"),
        ("train.seed=1 --baseline lost", "cannot read lost"),
        ("train.seed=1 --tolerance 5", "a share such as 0.05"),
        ("collectives launch.device=cpu", "nobody to talk to"),
    ],
)
def test_a_mistake_stops_the_sweep_before_it_starts(primus, workdir, arguments, message):
    done = primus(f"bench {arguments}")
    assert (done.code, message in done.err) == (2, True), done.err
    assert not list(workdir.iterdir())


def test_users_text_stays_text_in_the_tables():
    results = [Result("=cmd|' /C calc'!A0", "failed", '<b>*a*|"b",\nc', change=-0.5)]
    (row,) = csv.DictReader(io.StringIO(as_csv(results)))
    assert (row["name"], row["cause"], row["change"]) == ("'" + results[0].name, results[0].cause, "-0.5")
    assert as_markdown(results).splitlines()[2].endswith(r'| \<b\>\*a\*\|"b", c |')


@pytest.mark.parametrize(
    ("speed", "device", "status"), [(96, "a", "ok"), (94, "a", "regressed"), (200, "b", "refused")]
)
def test_against_a_baseline(speed, device, status):
    baseline = Result("x", "ok", device="a", tokens_per_second=100)
    assert Result("x", "ok", device=device, tokens_per_second=speed).against(baseline, 0.05).status == status


def test_the_shapes_are_one_ranks(workdir):
    sizes = ["model=llama3_8B", "parallel.tensor=2", "data.seq_length=4096", "train.micro_batch_size=1"]
    experiment = load_experiment(None, sizes)
    layout = lay_out(experiment, 4)
    assert {name: shape for name, shape, _ in shapes.gemms(experiment, layout, "bfloat16")[::3]} == {
        "self_attn.qkv forward": "4096 x 3072 x 4096",
        "self_attn.o_proj forward": "4096 x 4096 x 2048",
        "mlp.gate_up forward": "4096 x 14336 x 4096",
        "mlp.down_proj forward": "4096 x 4096 x 7168",
        "output forward": "4096 x 64128 x 4096",
    }
    _, _, forward = shapes.attention(experiment, layout, "bfloat16", gpu=True)[0]
    assert rate(forward, 1e-12)[0] == pytest.approx(4 * 16 * 4096**2 * 128 / 2)
    talk = {name: probe for name, _, probe in shapes.collectives(experiment, layout, "bfloat16")}
    assert (talk["tensor all-reduce"]["size"], talk["data all-gather"]["group"]) == (2**25, [2, 2])


@pytest.mark.e2e
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rows"), [("gemm", 15), ("attention", 2), ("collectives launch.processes=2", 3)]
)
def test_operations_are_timed(primus, kind, rows):
    found = primus(f"bench {kind} --json launch.device=cpu train.global_batch_size=2").json()["operations"]
    assert [each["error"] for each in found] == [None] * rows
    assert all(0 < each["rate"] < 1000 for each in found)


@pytest.mark.e2e
@pytest.mark.slow
def test_a_sweep_goes_past_failures_and_resumes_after_ctrl_c(cli):
    faults = "env.TOY_FAULT=none,exhaust 0 5,raise 0 5,wait 0 5,other"
    sweep = cli("bench toy.yaml --output sweep env.TOY_SECONDS=0.02 --sweep", faults)
    sweep.until(lambda: list(Path("sweep").glob("04-*/fault")))
    sweep.process.send_signal(signal.SIGINT)
    assert "--output sweep to go on" in sweep.ends(130).err
    assert not cli.left_behind()
    first, *others = runs()
    assert [run["status"] for run in others] == ["out of memory", "failed", "interrupted", "not run"]
    assert "ValueError" in others[1]["cause"]
    assert not any(run["tokens_per_second"] for run in others)
    seconds = sorted(event["seconds"] for event in events("step", f"sweep/{first['folder']}")[2:])
    assert (first["timed_steps"], first["step_seconds"]) == (18, seconds[9])
    assert first["tokens_per_second"] == pytest.approx(16 * 128 / seconds[9])

    again = cli("bench toy.yaml --output sweep env.TOY_SECONDS=0.02 --sweep", faults)
    again.until(lambda: len(list(Path("sweep").glob("04-*/fault"))) == 2)
    last = max(Path("sweep").glob("04-*"))
    os.kill(events("rank_started", last)[0]["pid"], signal.SIGKILL)
    assert "measured earlier" in again.ends(1).err
    assert runs()[0] == first
    assert [run["status"] for run in runs()[3:]] == ["failed", "ok"]
    assert "holds another sweep" in cli("bench toy.yaml --output sweep").ends(2).err


@pytest.mark.e2e
@pytest.mark.nightly
def test_a_slower_run_fails_against_its_baseline(cli):
    cli("bench toy.yaml --output before train.steps=5").ends()
    done = cli("bench toy.yaml --baseline before --csv train.steps=5", TOY_SECONDS=0.5).ends(1)
    (row,) = csv.DictReader(io.StringIO(done.out))
    assert (row["status"], float(row["change"]) < -0.05) == ("regressed", True)


def test_the_menu_previews_takes_overrides_and_survives_mistakes(cli):
    Path("examples").mkdir()
    Path("examples/demo.yaml").write_text("model: tiny  # a remark\nbackend: toy\n")
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "primus_core", "bench", "--dry-run"]
    with subprocess.Popen(command, env=cli.env, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        screen = ""
        for answer in ("9", "p 1", "1", "train.sed=1", "1", "train.seed=1,2 train.steps=5", "y", None):
            part = ""
            while not part.endswith(("leave: ", "sweep: ", "[Y/n] ")) and part.count("primus train") < 2:
                part += os.read(keyboard, 4096).decode()
            screen += part
            os.write(keyboard, f"{answer}\n".encode() if answer else b"")
    os.close(keyboard)
    assert process.returncode == 0
    for text in (
        "from 1 to 1",
        "# a remark",
        "Did you mean train.seed",
        "train.steps=5 --sweep train.seed=1,2",
    ):
        assert text in screen
