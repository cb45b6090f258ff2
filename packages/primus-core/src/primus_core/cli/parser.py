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

_PROMPT_OVERRIDES = """\
overrides:
  --data.tokenizer, --data.chat_template, --data.template_options.NAME, --data.fields.NAME and --plugins, as in
  an experiment."""
_SOURCE = "a run, a model's or adapter's folder, or a Hub id"
_STEP = "a run's step, or `best`; default: the last"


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

    def with_forms(self, *names: str) -> "_Parser":
        group = self.add_mutually_exclusive_group()
        for name in ("JSON", *names):
            group.add_argument(f"--{name.lower()}", action="store_true", help=f"print {name}")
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
    train.add_argument(
        "--dry-run", action="store_true", help="print the workers' plan, or the job's script and commands"
    )

    for stage, module in (("pretrain", "pre_trainer"), ("posttrain", "post_trainer")):
        # As AMD's Primus is run. Not argparse's own subcommands, which cannot stand where a file may.
        child = train.commands[stage] = _Parser(
            prog=f"{train.prog} {stage}", description=f"Train modules.{module} of a file of AMD's Primus"
        )
        child.add_argument("--config", dest="file", required=True, metavar="FILE", help="the experiment file")
        child.add_argument("--dry-run", action="store_true", help="print the workers' plan")
        child.set_defaults(handler="train:train", stage=stage)
        child.epilog = _OVERRIDES
    train.set_defaults(stage=None)
    train.usage = f"{train.usage}\n       {train.prog} pretrain|posttrain --config FILE [options] [overrides]"

    config = root.command("config", "check and inspect an experiment")
    check = config.command("check", "validate experiments, on any machine", "config:check")
    check.with_experiment("[FILE ...]").with_json()
    check.add_argument("more", nargs="*", metavar="FILE", help="more files, each checked by itself")
    config.command("show", "print the resolved experiment", "config:show").with_experiment().with_json()
    explain = config.command("explain", "say where values came from", "explain:explain")
    explain.with_experiment("[KEY ...]").with_json()
    explain.add_argument(
        "keys", nargs="*", metavar="KEY", help="a key or section; default: every key that was set"
    )
    convert = config.command("convert", "rewrite a file of AMD's Primus in the short form", "config:convert")
    convert.with_experiment().add_argument("--to", metavar="FILE", help="a new file; default: print it")

    root.command("models", "list the presets", "listings:models").with_json()
    root.command(
        "patches", "list the patches, and whether each would apply", "listings:patches"
    ).with_experiment().with_json()

    data = root.command("data", "work with training data")
    prepare = data.command("prepare", "tokenize an experiment's files ahead of time", "data:prepare")
    spread = prepare.with_experiment().with_json().add_mutually_exclusive_group()
    spread.add_argument("--array", type=int, metavar="N", help="submit the work as a Slurm array of N tasks")
    spread.add_argument(
        "--part", metavar="I/N", help="do only every Nth shard, from shard I (counted from 0)"
    )
    prepare.add_argument(
        "--dry-run", action="store_true", help="with --array, print the job and submit nothing"
    )
    samples = data.command("show", "print samples, with the trained tokens marked", "data:show")
    samples.with_experiment().with_json()
    samples.add_argument("--samples", type=int, default=3, metavar="N", help="how many; default: 3")

    export = root.command("export", "write a run's model as a Hugging Face folder", "export:export")
    export.add_argument("run", metavar="RUN", help="a run folder")
    export.add_argument("--to", required=True, metavar="DIR", help="the folder to create")
    export.add_argument(
        "--step", type=_steps, help="a step, `best`, or several to average, as in 800,900; default: the last"
    )
    export.add_argument(
        "--average",
        type=_size,
        metavar="N",
        help="the mean of the last N checkpoints up to --step, or the N best",
    )
    export.add_argument("--plugins", metavar="FILES", help="those that the run was trained with")
    export.add_argument(
        "--merge", action="store_true", help="write a LoRA run as whole weights, not an adapter"
    )
    export.add_argument(
        "--dtype", choices=("bf16", "fp16", "fp32"), help="the type of the weights; default: the checkpoint's"
    )
    tokenizers = export.add_mutually_exclusive_group()
    tokenizers.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="the tokenizer that made the run's .bin files: a folder, an id or `bytes`",
    )
    tokenizers.add_argument("--no-tokenizer", action="store_true", help="leave the tokenizer's files out")

    _add_generate(root)
    _add_eval(root)

    preflight = root.command("preflight", "check the machines before a job", "preflight:preflight")
    preflight.with_experiment().with_forms("Markdown")
    preflight.add_argument("--quick", action="store_true", help="leave out the timed checks")
    preflight.add_argument("--strict", action="store_true", help="exit 1 on a warning too")

    _add_project(root)
    _add_bench(root)

    report = root.command("report", "compare runs on one HTML page", "report:report")
    report.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    report.add_argument("--to", default="report.html", metavar="FILE", help="default: report.html")
    return root


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _step(text: str) -> int | str:
    if text != "best" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a step or `best`, got {text!r}")
    return text if text == "best" else int(text)


def _steps(text: str) -> list[int] | str:
    return text if text == "best" else [_size(each.strip()) for each in text.split(",")]


def _add_eval(root: _Parser) -> None:
    child = root.command(
        "eval", "measure a model's held-out loss, or its scores on benchmarks", "evaluate:evaluate"
    )
    child.usage = f"{child.prog} SOURCE [FILE] [options] [overrides]"
    child.epilog = _OVERRIDES
    child.add_argument("source", metavar="SOURCE", help=_SOURCE)
    child.add_argument("file", nargs="?", metavar="FILE", help="an experiment file, for its data and layout")
    child.with_json().add_argument("--step", type=_step, help=_STEP)
    tasks = child.add_argument_group("lm-evaluation-harness")
    tasks.add_argument("--tasks", metavar="NAMES", help="its tasks or your YAML files, separated by commas")
    tasks.add_argument("--shots", type=int, metavar="N", help="examples in each prompt; default: the task's")
    tasks.add_argument("--limit", type=_size, metavar="N", help="samples of each task; default: all")
    tasks.add_argument("--chat", action="store_const", const=True, help="use the chat template")
    tasks.add_argument("--batch-size", type=_size, metavar="N", help="default: 8")
    tasks.add_argument("--device", choices=("auto", "cpu", "gpu"), help="default: auto")


def _add_generate(root: _Parser) -> None:
    generate = root.command("generate", "answer prompts with a trained model", "generate:generate")
    generate.usage = f"{generate.prog} SOURCE [--prompt TEXT | --prompts FILE] [options] [overrides]"
    generate.epilog = _PROMPT_OVERRIDES
    generate.add_argument("source", metavar="SOURCE", help=_SOURCE)
    given = generate.add_mutually_exclusive_group()
    given.add_argument(
        "--prompt", action="append", metavar="TEXT", help="default: standard input, or on a terminal a chat"
    )
    given.add_argument("--prompts", metavar="FILE", help="a .txt file with one on each line, or records")
    generate.add_argument("--system", metavar="TEXT", help="a system prompt")
    generate.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the chat template; default: after fine-tuning, and for a model that has one",
    )
    generate.add_argument("--step", type=_step, help=_STEP)
    generate.add_argument("--max-tokens", type=_size, default=256, metavar="N", help="default: 256")
    generate.add_argument("--temperature", type=float, metavar="T", help="0 is greedy; default: the model's")
    generate.add_argument("--top-p", type=float, metavar="P", help="default: the model's")
    generate.add_argument("--top-k", type=_size, metavar="K", help="default: the model's")
    generate.add_argument("--seed", type=int, metavar="N", help="for sampling; default: a new one")
    generate.add_argument("--batch-size", type=_size, default=8, metavar="N", help="default: 8")
    generate.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto", help="default: auto")
    generate.add_argument("--json", action="store_true", help="print a line of JSON for each prompt")


def _add_project(root: _Parser) -> None:
    project = root.command("project", "predict memory, speed and the best layout, with no GPU")
    for name, summary in {
        "memory": "project each rank's memory, and whether it fits",
        "performance": "project the step time and throughput",
        "pipeline": "simulate a pipeline's schedule, and draw it",
        "search": "rank the layouts that fit, by projected speed",
    }.items():
        child = project.command(name, summary, f"project.{name}:{name}").with_experiment().with_json()
        child.add_argument(
            "--hardware", metavar="NAME", help="such as h200 or mi300x, or a file; default: h100"
        )
        child.add_argument(
            "--gpus", type=int, metavar="N", help="default: from `launch`, else the fewest possible"
        )
        default = "all" if name == "performance" else "the first"
        child.add_argument("--phase", type=int, metavar="N", help=f"in a run with phases; default: {default}")
    project.commands["performance"].add_argument(
        "--measure",
        action="store_true",
        help="time a few real layers on this machine's GPU, or reuse their saved times",
    )
    project.commands["search"].add_argument("--top", type=int, default=10, metavar="N", help="default: 10")
    pipeline = project.commands["pipeline"]
    pipeline.add_argument(
        "--to", metavar="FILE", help="write the timeline: .svg, or .json for a Chrome trace"
    )
    schedules = ("1f1b", "interleaved", "zb-h1", "zb-h2", "zbv")
    pipeline.add_argument("--schedule", choices=schedules, help="default: the experiment's, else 1f1b")
    bare = pipeline.add_argument_group(
        "with no experiment", "A time may also be a list, one for each rank: 1,1,2."
    )
    bare.add_argument("--stages", type=int, metavar="N", help="pipeline ranks")
    bare.add_argument("--microbatches", type=int, metavar="N", help="micro-batches in a step")
    bare.add_argument(
        "--virtual-stages", type=int, metavar="N", help="default: 2 for interleaved and zbv, else 1"
    )
    for name, what in (("forward", "forward"), ("backward", "input gradient"), ("weight", "weight gradient")):
        bare.add_argument(f"--{name}", metavar="TIME", help=f"a micro-batch's {what} on a rank; default: 1")
    bare.add_argument("--communication", metavar="TIME", help="one transfer between ranks; default: 0")


def _add_bench(root: _Parser) -> None:
    kinds = {
        "gemm": "time a model's matmuls",
        "attention": "time a model's attention",
        "collectives": "time what a layout's ranks send each other",
    }
    bench = root.command("bench", "time several experiments, or a grid of settings", "bench:sweep")
    bench.usage = f"{bench.prog} [FILE ...] [options] [overrides]\n       {bench.prog} {'|'.join(kinds)} ..."
    bench.epilog = _OVERRIDES
    bench.add_argument("files", nargs="*", metavar="FILE", help="experiment files; with no arguments, a menu")
    bench.add_argument(
        "--sweep", action="append", default=[], metavar="KEY=A,B", help="run each value; repeat for a grid"
    )
    bench.add_argument("--output", metavar="DIR", help="the sweep's folder; giving it again resumes")
    bench.add_argument("--baseline", metavar="DIR", help="an earlier sweep; a slower run then fails")
    bench.add_argument(
        "--tolerance", type=float, default=0.05, metavar="SHARE", help="how much slower; default: 0.05"
    )
    bench.add_argument("--dry-run", action="store_true", help="list the runs")
    bench.with_forms("Markdown", "CSV")
    for kind, summary in kinds.items():
        # Not argparse's own subcommands, which cannot stand where a file may.
        child = bench.commands[kind] = _Parser(prog=f"{bench.prog} {kind}", description=summary.capitalize())
        child.with_experiment().with_forms("Markdown", "CSV").set_defaults(
            handler="bench:operations", kind=kind
        )


def parse(argv: Sequence[str], backend: str | None) -> argparse.Namespace:
    root = parser = build(backend)
    rest = list(argv)
    while rest and rest[0] in parser.commands:
        parser = parser.commands[rest.pop(0)]
    needs_command = parser.get_default("handler") is None
    if needs_command and not rest:
        parser.print_help()
        raise SystemExit(2)
    if needs_command and not rest[0].startswith("-"):
        hint = suggest(rest[0], parser.commands) or f" It has: {', '.join(parser.commands)}."
        raise ConfigError(f"{parser.prog} has no command {rest[0]!r}.{hint}")
    overrides = _take_overrides(parser, rest) if parser.epilog in (_OVERRIDES, _PROMPT_OVERRIDES) else []
    arguments = parser.parse_args(rest)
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
