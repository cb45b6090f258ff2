"""Follows a page of the manual as its reader would, in one folder, on the real engines and a CPU."""

import json
import os
import pty
import re
import runpy
import socket
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import pytest
from huggingface_hub import constants

from harness import manual_exceptions as exceptions
from harness import manual_inputs, manual_outcomes
from harness.fixtures import Result
from harness.manual import Command, Program, steps
from harness.tiers import BACKENDS
from primus_core.cli.parser import parse
from primus_core.cluster.launcher import is_loopback

PROGRAMS = {"primus": None} | {f"primus-{name}": name for name in BACKENDS}
_START_WORK = (
    "train:train",
    "bench:sweep",
    "bench:operations",
    "preflight:preflight",
    "data:prepare",
    "data:show",
    "evaluate:evaluate",
)


def parsed(command: Command) -> Namespace:
    return parse(command.words[1:], PROGRAMS[command.program])


def stay_on_this_machine(monkeypatch: pytest.MonkeyPatch, folder: Path) -> None:
    """The manual names hosts, buckets and models. `folder/hub` is all of the Hub that a test can reach."""
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")
    look_up = socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        if host and not is_loopback(host):
            pytest.fail(f"a command of the manual looked for {host}")
        return look_up(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


class Reader:
    def __init__(self, primus, cli, capsys):
        self._primus, self._cli, self._capsys = primus, cli, capsys
        # Of the page's Python.
        self.variables: dict[str, Any] = {}
        self.printed = ""

    def follow(self, page: Path) -> None:
        manual_inputs.write_own(page)
        for step in steps(page):
            exception = exceptions.not_run(page, step)
            try:
                if not exception:
                    self.run(step)
                elif exception.instead == "planned":
                    self._primus_command(step, "--dry-run")
            except Exception as error:
                error.add_note(f"while following {page.name}, at: {step.text}")
                raise

    def run(self, step: Command | Program) -> None:
        if isinstance(step, Program):
            Path("block.py").write_text(step.text)
            self._python(["block.py"])
        elif step.program.endswith(".py"):
            self._python(step.words)
        elif step.program in PROGRAMS:
            self._primus_command(step)
        elif not is_for_ci(step):
            pytest.fail(f"the tests cannot run `{step.text}`. Teach them to, or add it to NOT_RUN.")

    def _python(self, words: list[str]) -> None:
        self._capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", words)
            self.variables = runpy.run_path(words[0], self.variables, run_name="__main__")
        self.printed += self._capsys.readouterr().out

    def _primus_command(self, command: Command, *more: str) -> None:
        if command.words[1:] == ["bench"]:
            self._menu()
            return
        words, backend = [*command.words[1:], *more], PROGRAMS[command.program]
        if "--dry-run" not in words and any(re.match(r"(\S+=)?[/~]", word) for word in words):
            pytest.fail("this command needs a path outside the working folder. Add it to NOT_RUN.")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in command.variables.items():
                patch.setenv(name, value)
            arguments, settings = parse(words, backend), None
            call = self._in_a_process if {"--plugins", "unigram"} & {*words} else self._primus
            if arguments.handler in _START_WORK and not getattr(arguments, "dry_run", False):
                settings = self._settings(arguments, call)
                _assert_local(arguments, settings)
                if arguments.handler == "train:train":
                    # At the page's own sizes too, because the overrides could mend a mistake in them.
                    planned = call([*words, "--dry-run", "--launch.device=cpu", "--output=unused"], backend)
                    assert planned.code == 0, planned.err
            words += exceptions.overrides(arguments.handler, settings)
            before = manual_outcomes.runs()
            result = call(words, backend)
        assert result.code == 0, result.out + result.err
        manual_outcomes.check(manual_outcomes.Done(arguments, settings, result, before))

    def _settings(self, arguments: Namespace, call: Callable[..., Result]) -> dict:
        """Of the experiment that a command names, or of a sweep's first."""
        files = getattr(arguments, "files", None) or [getattr(arguments, "file", None)]
        words = ["config", "show", "--json", *filter(None, files[:1]), *arguments.overrides]
        return call(words, arguments.backend).json()

    def _in_a_process(self, words: list[str], backend: str | None) -> Result:
        """For the page's own plugins, which a process cannot forget."""
        done = self._cli("", *words, *([f"--backend={backend}"] if backend else []))
        return Result(done.process.wait(600), done.out, done.err)

    def _menu(self) -> None:
        """On a terminal, previews the first file and leaves."""
        keyboard, terminal = pty.openpty()
        os.write(keyboard, b"p 1\n\n")
        command = [sys.executable, "-m", "primus_core", "bench"]
        subprocess.run(command, stdin=terminal, stdout=terminal, check=True, timeout=120)
        screen = os.read(keyboard, 2**16).decode()
        os.close(keyboard)
        os.close(terminal)
        assert all(text in screen for text in ("1  a.yaml", "examples/llama3.1_8B.yaml", "tokens a step"))


def is_for_ci(step: Command | Program) -> bool:
    """test_manual_ci.py runs these, in a repository."""
    return isinstance(step, Command) and "primus-ci" in step.words


def _assert_local(arguments: Namespace, settings: dict) -> None:
    launch, log = settings["launch"], settings["log"]
    elsewhere = {
        "Slurm": launch["mode"] == "slurm" or getattr(arguments, "array", None),
        "a container": launch["container"],
        "several nodes": "NNODES" in os.environ or (launch["nodes"] > 1 and launch["only_rank"] is None),
        "a URL": "://" in json.dumps(settings),
        "a tracker": log["wandb"] or log["mlflow"],
    }
    if needs := [name for name, needed in elsewhere.items() if needed]:
        pytest.fail(f"this command needs {needs[0]}. Add it to NOT_RUN.")
