"""The tutorial with its published model. test_manual.py follows it with a tiny one."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
import yaml
from harness.manual import ROOT, blocks, commands

PAGE = ROOT / "docs/tutorial.md"


def test_the_page_quotes_the_examples_files():
    folder = ROOT / "examples/finetuning"
    assert yaml.safe_load(blocks(PAGE, "yaml")[0]) == yaml.safe_load((folder / "lora.yaml").read_text())
    assert blocks(PAGE, "json")[0] in (folder / "orders.jsonl").read_text()


@pytest.mark.e2e
@pytest.mark.nightly
def test_the_published_model_prints_what_the_page_shows(train, primus, capsys):
    shutil.copytree(ROOT / "examples/finetuning", "examples/finetuning")
    for command in (each for each in commands(PAGE) if each.program == "primus"):
        words = command.words[1:]
        if words[0] == "train":  # the last one only varies the first
            words += ["--launch.device=cpu", *["--dry-run"] * (not command.shown)]
        result = primus(words)
        assert result.code == 0, (words, result.err)
        # A line is cut at "...", and its decimals may differ with the machine.
        for piece in (each.strip() for line in command.shown for each in line.split("...")):
            pattern = re.sub(r"\d+\\\.\d+", r"[\\d.]+", re.escape(piece))
            assert re.search(pattern, result.out + result.err), piece
    Path("ask.py").write_text(blocks(PAGE, "python")[0])
    runpy.run_path("ask.py")
    assert capsys.readouterr().out.strip() == "ORDER 5 x milkshake (medium)"
