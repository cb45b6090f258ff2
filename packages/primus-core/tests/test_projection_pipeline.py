"""The pipeline simulator against the bubbles of the zero-bubble paper, and against its own rules."""

import json
import random
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest

from primus_core.projection import simulator
from primus_core.projection.schedules import PipelineSchedule
from primus_core.projection.simulator import Times, simulate

SHAPES = [("1f1b", 1), ("interleaved", 3), ("zb-h1", 1), ("zb-h1", 2), ("zb-h2", 1), ("zbv", 2)]


def draws(allowed=lambda p, m, f, b, w: True, count=150):
    """Whole times, so that the formulas hold exactly."""
    rng, found = random.Random(0), []
    while len(found) < count:
        draw = rng.randint(1, 8), rng.randint(1, 24), *(rng.randint(1, 9) for _ in range(3))
        found += [draw] * allowed(*draw)
    return found


def even(name, p, m, f, b, w, chunks=1):
    return simulate(PipelineSchedule(name, p, chunks, m), [Times(f, b, w)] * p * chunks)


def uneven(name, chunks, rng, rounds):
    ranks = rng.randint(1, 5)
    extra = 0 if chunks > 1 and name != "zbv" else rng.randrange(ranks)
    times = [Times(*(rng.randint(1, 9) for _ in range(3))) for _ in range(ranks * chunks)]
    return PipelineSchedule(name, ranks, chunks, ranks * rounds - extra), times, rng.randint(0, 3)


def test_1f1b():
    for p, m, f, b, w in draws():
        assert even("1f1b", p, m, f, b, w).step_time == (m + p - 1) * (f + b + w)


def test_interleaving_leaves_the_bubble_of_one_piece():
    for p, m, f, b, w in draws(lambda p, m, *_: m % p == 0):
        chunks = 2 + m % 3
        assert even("interleaved", p, m, f, b, w, chunks).step_time == (m * chunks + p - 1) * (f + b + w)


def test_zb_h1():
    for p, m, f, b, w in draws(lambda p, m, f, b, w: w <= min(f, b) and m >= p):
        assert even("zb-h1", p, m, f, b, w).step_time == m * (f + b + w) + (p - 1) * (f + b - w)


def test_zb_h2():
    for p, m, f, b, w in draws(lambda p, m, f, b, w: m >= 2 * p - 1 and 2 * w <= f + b, count=400):
        # Where W exceeds F, the first rank runs out of its 2p - 1 forwards before a gradient can be back.
        bubble = (p - 1) * (f + b - 2 * w if w <= f else b - f)
        assert even("zb-h2", p, m, f, b, w).period == m * (f + b + w) + bubble, (p, m, f, b, w)


def test_zbv_has_no_bubble_when_the_three_times_are_equal():
    for p, m, f, _, _ in draws(lambda p, m, *_: m >= 2 * p - 1, count=50):
        assert even("zbv", p, m, f, f, f, chunks=2).period == m * 6 * f


@pytest.mark.parametrize(("name", "chunks"), SHAPES)
def test_every_task_runs_once_and_as_soon_as_it_may(name, chunks):
    rng = random.Random(1)
    for _ in range(40):
        schedule, times, transfer = uneven(name, chunks, rng, rounds=rng.randint(1, 6))
        ranks, last = simulate(schedule, times, transfer).ranks, len(times) - 1
        ends = {
            (s.kind[0], s.stage, s.micro_batch): (rank, s.end)
            for rank, spans in enumerate(ranks)
            for s in spans
        }
        passes = 3 if name.startswith("zb") else 2
        assert len(ends) == sum(map(len, ranks)) == passes * len(times) * schedule.micro_batches
        for rank, spans in enumerate(ranks):
            for before, (kind, stage, micro, start, end) in pairwise([None, *spans]):
                backward = ("B", stage + 1) if stage < last else ("F", stage)
                needs = {"F": ("F", stage - 1), "W": ("B", stage)}.get(kind, backward)
                source, sent = ends.get((*needs, micro), (rank, 0))
                assert start == max(before.end if before else 0, sent + transfer * (source != rank))
                assert end - start == sum(times[stage]["FBW".index(letter)] for letter in kind)


@pytest.mark.parametrize(("name", "chunks"), SHAPES)
def test_the_peak_of_a_short_run_is_that_of_the_whole(name, chunks):
    rng = random.Random(2)
    for _ in range(20):
        schedule = uneven(name, chunks, rng, rounds=rng.randint(1, 9))[0]
        sizes = [rng.randint(1, 9) for _ in range(chunks)]
        for rank in range(schedule.ranks):
            level = most = 0
            for kind, chunk, _ in schedule.order(rank):
                level += sizes[chunk] * {"F": 1, "B": 0}.get(kind, -1)
                most = max(most, level)
            assert most == max(sum(map(int.__mul__, sizes, counts)) for counts in schedule.held(rank))


@pytest.mark.parametrize(("name", "chunks"), SHAPES)
def test_extending_the_steady_state_gives_the_simulated_time(name, chunks, monkeypatch):
    monkeypatch.setattr(simulator, "_MOST_FORWARDS", 300)
    schedule = PipelineSchedule(name, 4, chunks, 400)
    times = [Times(3 + stage % 3, 4, 2) for stage in range(4 * chunks)]
    exact = simulate(schedule, times, 0.5).step_time
    assert simulator.step_time(schedule, times, 0.5) == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "period", "first_holds"),
    [("1f1b", 117, 8), ("interleaved", 106.5, 11.5), ("zb-h1", 103, 8), ("zb-h2", 96, 15), ("zbv", 96, 8)],
)
def test_the_bare_command(primus, name, period, first_holds):
    times = "--forward 1 --backward 1 --weight 1"
    found = primus(f"project pipeline --schedule {name} --stages 8 --microbatches 32 {times} --json").json()
    assert (found["period"], found["ranks"][0]["in_flight"]) == (period, first_holds)
    assert found["ranks"][0]["bubble_time"] == found["step_time"] - 96


def test_uneven_ranks_and_transfers_lie_on_one_micro_batchs_path(primus):
    command = "project pipeline --stages 3 --microbatches 1 --forward 1,2,4 --communication 0.5 --json"
    assert primus(command).json()["step_time"] == 7 + 3 * 2 + 4 * 0.5


def test_the_picture_and_the_trace_hold_every_task(primus):
    for name in ("out/step.svg", "step.json"):
        assert primus(f"project pipeline --schedule zbv --stages 2 --microbatches 3 --to {name}").code == 0
    tips = ElementTree.parse("out/step.svg").findall(".//{*}title")
    spans = [each for each in json.loads(Path("step.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert len({tip.text for tip in tips}) == len(spans) == 4 * 3 * 3
    assert sum(span["dur"] for span in spans) == 2 * 3 * 3 * 1e6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stages 4", "--microbatches: give a number"),
        ("--stages 0 --microbatches 2", "--stages: give a number"),
        ("--stages 4 --microbatches 6 --schedule interleaved", "a multiple of 4 micro-batches"),
        ("--stages 4 --microbatches 8 --schedule zbv --virtual-stages 3", "zbv has 2"),
        ("--stages 4 --microbatches 8 --forward 1,2", "or 4 with commas"),
        ("--stages 4 --microbatches 8 --weight nan", "--weight: expected a time"),
        ("--stages 1 --microbatches 1 --forward 0 --backward 0 --weight 0", "all 0"),
        ("--stages 4 --microbatches 8 --model tiny", "not both"),
        ("--stages 9999 --microbatches 9999", "Simulate fewer"),
        ("--stages 4 --microbatches 8 --to step.png", "ends in .svg"),
    ],
)
def test_mistakes(primus, flags, message):
    result = primus(f"project pipeline {flags}")
    assert result.code == 2
    assert message in result.err
