"""What the manual's commands name must exist, also in those that no test can run."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from argparse import ArgumentParser
from unittest import mock

import pytest
from harness.manual import PAGES, ROOT, Command, commands, quoted, steps
from harness.manual_exceptions import NOT_RUN, not_run
from harness.manual_inputs import write_models
from harness.manual_reader import PROGRAMS, parsed, stay_on_this_machine

from primus_core import load_experiment
from primus_core.cli.parser import build
from primus_core.config import keys

COMMANDS = [(page, command) for page in PAGES for command in commands(page)]
# The changelog names what once was.
QUOTED = [text for page in PAGES if page.name != "CHANGELOG.md" for text in quoted(page)]
PROJECTS = {
    project["project"]["name"]: project
    for path in (ROOT / "pyproject.toml", *ROOT.glob("packages/*/pyproject.toml"))
    for project in [tomllib.loads(path.read_text())]
}
WORKSPACE = PROJECTS["primus-workspace"]


def lines_of(program):
    """In blocks and in sentences, from the program's name on, and each once."""
    found = [*(command for _, command in COMMANDS), *(Command(text) for text in QUOTED if " " in text)]
    starts = (each for each in found if re.search(rf"(^| ){program}( |$)", each.text))
    return sorted({shlex.join(each.words) for each in starts if re.fullmatch(program, each.program)})


def test_every_exception_still_covers_a_command():
    used = {not_run(page, step) for page in PAGES for step in steps(page)}
    assert [each for each in NOT_RUN if each not in used] == []


def test_what_is_said_to_be_parsed_is_parsed_below():
    chosen = [each for page, each in COMMANDS if (why := not_run(page, each)) and why.instead == "parsed"]
    known = rf"(\| xargs )?({'|'.join(PROGRAMS)}|pytest|benchmarks/\S+\.py)( |$)"
    assert [
        each.text for each in chosen if not re.search(rf"(^|\| xargs ){known}", " ".join(each.words))
    ] == []


def test_primus_commands_parse():
    """Also those of the nightly tier's pages."""
    lines = [Command(re.sub(r".*\| xargs ", "", command.text)) for _, command in COMMANDS]
    assert all(parsed(each).handler for each in lines if each.program in PROGRAMS)


def test_the_primus_commands_and_flags_in_sentences_exist():
    known, missing = {*keys.fields(), *keys.sections()}, []
    mentions = [text.split() for text in QUOTED if text.split(" ")[0] in PROGRAMS]
    for _, *words in mentions:
        parser = build(None)
        while words and words[0] in parser.commands:
            parser = parser.commands[words.pop(0)]
        flags = [word for word in words if word.startswith("--") and word[2:] not in known]
        missing += [(parser.prog, flag) for flag in flags if flag not in parser._option_string_actions]
        missing += [(parser.prog, word) for word in words[:1] if word.isalpha() and word.islower()]
    assert mentions
    assert missing == []


def test_the_paths_exist():
    texts = [command.text for _, command in COMMANDS if "xargs" not in command.text] + QUOTED
    pattern = r"(?:^|[ ='])(?:\./)?((?:packages|benchmarks|examples|tests|docs|\.ci)/[^ ;\[']*)"
    named = {path for text in texts for path in re.findall(pattern, text.replace('"', "")) if "<" not in path}
    paths = {
        f"{start}{choice}{end}"
        for start, choices, end in (
            re.fullmatch(r"([^{]*)\{?([^}]*)\}?(.*)", path).groups() for path in named
        )
        for choice in choices.split(",")
    }
    assert paths
    assert [path for path in sorted(paths) if not any(ROOT.glob(path))] == []


def test_uv_is_asked_for_what_the_workspace_has():
    texts = [*(command.text for _, command in COMMANDS), *QUOTED]
    for text in (each for each in texts if re.search(r"\buv (run|sync) ", each)):
        named = {flag: re.findall(rf" --{flag} (\S+)", text) for flag in ("package", "extra", "group")}
        chosen = [PROJECTS[name] for name in named["package"]] or [WORKSPACE]
        chosen = list(PROJECTS.values()) if "--all-packages" in text else chosen
        extras = {name for each in chosen for name in each["project"].get("optional-dependencies", ())}
        assert {*named["extra"]} <= extras, text
        assert {*named["group"]} <= {*WORKSPACE["dependency-groups"]}, text
        installed = {
            name for each in chosen for name in (each["project"]["name"], *each["project"]["dependencies"])
        }
        assert {Command(text).program} & (PROGRAMS.keys() - {"primus"}) <= installed, text


class _Parsed(Exception):
    """Ends a benchmark before it measures."""


@pytest.fixture
def parse_benchmark(monkeypatch):
    """Runs a script up to the end of its own parser, and returns the words that it would pass to Primus."""

    def stopping(parse):
        def stop(*arguments):
            raise _Parsed(parse(*arguments))

        return stop

    def run(script, words):
        with monkeypatch.context() as patch, mock.patch.dict(os.environ):
            patch.setattr(sys, "argv", [str(script), *words])
            patch.syspath_prepend(script.parent)
            name = "parse_known_args" if "parse_known_args" in script.read_text() else "parse_args"
            patch.setattr(ArgumentParser, name, stopping(getattr(ArgumentParser, name)))
            with pytest.raises(_Parsed) as stopped:
                runpy.run_path(str(script), run_name="__main__")
        (found,) = stopped.value.args
        return found[1] if name == "parse_known_args" else getattr(found, "overrides", [])

    yield run
    for path in ROOT.glob("benchmarks/**/*.py"):  # they import each other by short names
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]


@pytest.mark.parametrize("line", lines_of(r"benchmarks/\S+\.py"))
def test_a_benchmark_takes_its_arguments(line, parse_benchmark, workdir, monkeypatch):
    name, *words = shlex.split(line)
    script = ROOT / name
    if "ArgumentParser" not in (source := script.read_text()):
        assert [word for word in words if word.startswith("-") or "sys.argv" not in source] == []
        return
    stay_on_this_machine(monkeypatch, workdir)
    if "model.from" in line:
        write_models()
    overrides = parse_benchmark(script, [word for word in words if word != "--help"])
    assert {word for word in words if "=" in word} <= {*overrides}
    named = (path for path in ROOT.glob("benchmarks/workloads/*.yaml") if path.stem in words)
    load_experiment(next(named, None), overrides)


@pytest.mark.nightly
@pytest.mark.parametrize("line", lines_of("pytest"))
def test_a_pytest_command_selects_tests(line, tmp_path):
    command = [
        sys.executable,
        "-m",
        *shlex.split(line),
        "--collect-only",
        "-qq",
        "-n0",
        f"-ocache_dir={tmp_path}",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr  # 5 if it selects none
