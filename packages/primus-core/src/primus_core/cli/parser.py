"""The commands and their flags."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from primus_core.errors import ConfigError, suggest

_OVERRIDES = """\
overrides:
  Any key of the experiment file: --train.steps 5, --train.steps=5 and train.steps=5 are the same.
  An engine's own names work too, such as --train_iters 5. `config show` lists the keys."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.commands: dict[str, _Parser] = {}
        self._group: Any = None

    def command(self, name: str, summary: str, handler: str | None = None) -> "_Parser":
        self._group = self._group or self.add_subparsers(metavar="COMMAND", title="commands")
        child: _Parser = self._group.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:]
        )
        child.set_defaults(handler=handler)
        self.commands[name] = child
        return child

    def with_experiment(self, *before: str) -> "_Parser":
        self.add_argument(
            "file", nargs="?", metavar="FILE", help="an experiment file; default: the tiny model"
        )
        self.usage = " ".join([self.prog, "[FILE]", *before, "[options] [overrides]"])
        self.epilog = _OVERRIDES
        return self

    def with_json(self) -> "_Parser":
        self.add_argument("--json", action="store_true", help="print JSON")
        return self


def build(backend: str | None) -> _Parser:
    program = f"primus-{backend}" if backend else "primus"
    root = _Parser(prog=program, description="Train language models from one experiment file.")
    root.add_argument(
        "--version",
        action="store_const",
        dest="handler",
        const="listings:version",
        help="print the installed versions",
    )
    root.epilog = f"Start with `{program} train`, which trains a tiny model on built-in text."

    train = root.command("train", "train a model, or resume training", "train:train").with_experiment()
    train.add_argument("--dry-run", action="store_true", help="print the plan that the workers would get")

    config = root.command("config", "check and inspect an experiment")
    config.command(
        "check", "validate an experiment, on any machine", "config:check"
    ).with_experiment().with_json()
    config.command("show", "print the resolved experiment", "config:show").with_experiment().with_json()
    explain = config.command("explain", "say where values came from", "config:explain")
    explain.with_experiment("[KEY ...]").with_json()
    explain.add_argument(
        "keys", nargs="*", metavar="KEY", help="a key or section; default: every key that was set"
    )

    root.command("models", "list the presets", "listings:models").with_json()
    root.command(
        "patches", "list the patches, and whether each would apply", "listings:patches"
    ).with_experiment().with_json()

    data = root.command("data", "work with training data")
    data.command(
        "prepare", "tokenize an experiment's files ahead of time", "data:prepare"
    ).with_experiment().with_json()

    export = root.command("export", "write a run's model as a Hugging Face folder", "export:export")
    export.add_argument("run", metavar="RUN", help="a run folder")
    export.add_argument("--to", required=True, metavar="DIR", help="the folder to create")
    export.add_argument("--step", type=int, help="the checkpoint to export; default: the last")
    export.add_argument("--no-tokenizer", action="store_true", help="leave the tokenizer's files out")
    return root


def parse(argv: Sequence[str], backend: str | None) -> argparse.Namespace:
    root = parser = build(backend)
    own, rest = [], list(argv)
    while rest and rest[0] in parser.commands:
        parser = parser.commands[rest[0]]
        own.append(rest.pop(0))
    if parser.commands and not rest:
        parser.print_help()
        raise SystemExit(2)
    if parser.commands and not rest[0].startswith("-"):
        hint = suggest(rest[0], parser.commands) or f" It has: {', '.join(parser.commands)}."
        raise ConfigError(f"{parser.prog} has no command {rest[0]!r}.{hint}")
    overrides = _take_overrides(parser, rest) if parser.epilog == _OVERRIDES else []
    arguments = root.parse_args(own + rest)
    arguments.overrides, arguments.backend, arguments.program = overrides, backend, root.prog
    return arguments


def _take_overrides(parser: _Parser, arguments: list[str]) -> list[str]:
    """Remove the overrides from `arguments`. argparse would take an override's value for the file."""
    flags = parser._option_string_actions
    words, options, overrides = [], [], []
    while arguments:
        argument = arguments.pop(0)
        name = argument.partition("=")[0]
        if (flag := name.replace("_", "-")) in flags:
            options.append(flag + argument.removeprefix(name))
            if flags[flag].nargs != 0 and name == argument and arguments:
                options.append(arguments.pop(0))
        elif argument.startswith("--") or (name != argument and not os.path.isfile(argument)):  # noqa: PTH113
            overrides.append(argument)
            if name == argument and arguments and not arguments[0].startswith("--"):
                overrides.append(arguments.pop(0))
        else:
            words.append(argument)
    arguments += words + options
    return overrides
