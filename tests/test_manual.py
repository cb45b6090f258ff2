"""Each page's commands and programs, run in order. harness/manual_exceptions.py has every departure from them."""

import os
import re
import shlex

import pytest
from harness import manual_inputs
from harness.manual import PAGES, ROOT, Command, commands, name_of, steps
from harness.manual_exceptions import not_run
from harness.manual_reader import Reader, is_for_ci, stay_on_this_machine
from harness.tiers import nightly, slow

pytestmark = pytest.mark.e2e

# Any other page is in the slow tier.
TIERS = {"docs/tutorial.md": pytest.param, "docs/kernels.md": pytest.param}
TIERS |= dict.fromkeys(("docs/bench.md", "docs/extending.md", "docs/results.md"), nightly)

# The runs that a page takes for granted.
CHAT, FIRST = (commands(ROOT / f"docs/{name}.md")[0] for name in ("finetuning", "runs"))
EARLIER = {
    "docs/evaluation.md": [CHAT, FIRST],
    "docs/export.md": [CHAT, FIRST],
    "docs/bench.md": [Command(f"primus train {name}.yaml --output runs/{name}") for name in "ab"],
}

# What a page's Python must have made, from its variables and what it printed.
PROGRAMS_MAKE = {
    "docs/tutorial.md": lambda made, _: made["chat"][0]["generated_text"][-1]["role"] == "assistant",
    "docs/export.md": lambda _, printed: re.search(
        r"please\.<\|im_end\|>\n<\|im_start\|>assistant\n\s*\S", printed
    ),
    "docs/images.md": lambda _, printed: re.search(r"\d+% of the held-out drawings", printed),
    "docs/extending.md": lambda _, printed: len(re.findall(r"/runs/0\.00\d \d\.\d+$", printed, re.M)) == 2,
    "docs/kernels.md": lambda made, _: all(
        made[name].grad.isfinite().all() for name in ("sinks", "qkvzba", "zxbcdt")
    ),
    "packages/primus-core/README.md": lambda made, _: len(made["losses"]) == 5,
    "packages/primus-kernels/README.md": lambda _, printed: "rms_norm reference" in printed,
}


def has_work(page):
    exceptions = [not_run(page, step) for step in steps(page) if not is_for_ci(step)]
    return any(not each or each.instead == "planned" for each in exceptions)


@pytest.fixture
def reader(train, primus, cli, capsys, workdir, monkeypatch):
    stay_on_this_machine(monkeypatch, workdir)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cli.env |= {name: value for name, value in os.environ.items() if name.startswith(("HF_", "CUDA_"))}
    manual_inputs.write_shared()
    return Reader(primus, cli, capsys)


@pytest.mark.parametrize(
    "name", [TIERS.get(name_of(page), slow)(name_of(page)) for page in PAGES if has_work(page)]
)
def test_a_reader_can_follow(reader, name):
    for command in EARLIER.get(name, ()):
        reader.run(command)
    reader.follow(ROOT / name)
    if reader.variables or name in PROGRAMS_MAKE:
        assert PROGRAMS_MAKE[name](reader.variables, reader.printed), reader.printed


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("curl https://example.com", "cannot run"),
        ("primus train launch.mode=slurm", "needs Slurm"),
        ("primus data prepare job.yaml --array 2", "needs Slurm"),
        ("primus report /shared/run", "needs a path outside"),
        ("NNODES=2 primus preflight", "needs several nodes"),
        ("primus data show data.files=s3://bucket/text", "needs a URL"),
        ("primus eval my_model data.eval_files=s3://bucket/text", "needs a URL"),
    ],
)
def test_a_new_command_that_would_leave_this_machine_fails_before_it_starts(reader, text, complaint):
    with pytest.raises(pytest.fail.Exception, match=complaint):
        reader.run(Command(text))


def test_the_manuals_own_preset_backend_and_patch_work(cli):
    page = ROOT / "docs/extending.md"
    manual_inputs.write_own(page)
    chosen = [each.words[1:] for each in commands(page) if {"small", "unigram"} & {*each.words}]
    checked, trained, listed = (cli(shlex.join(words)).ends().out for words in chosen)
    assert "is valid: small" in checked
    first, last = map(float, re.search(r"loss ([\d.]+) -> (\d+\.\d+)", trained).groups())
    assert last < 0.7 * first
    assert "never called" not in trained
    assert re.search(r"wide +yes", listed)
    assert "It fits" in cli("project memory --backend unigram").ends().out  # it gives no traits
