"""`primus data prepare` and `primus data show`."""

import itertools
import json
import os
import re
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from primus_core.config.experiment import Experiment
from primus_core.config.phases import each_phase
from primus_core.data import prepare as tokenizing
from primus_core.data.batch import Sample
from primus_core.data.samples import StoredSamples
from primus_core.data.shards import describe
from primus_core.data.sources import Source, Sources, find_sources
from primus_core.data.tokenizer import load_tokenizer
from primus_core.errors import ConfigError
from primus_core.files import is_url, shown
from primus_core.launch.submit import make_array_job
from primus_core.loading.load import load_experiment
from primus_core.terminal import print_table

# Data must not be able to drive the terminal.
_ESCAPED = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def prepare(arguments: Namespace) -> int:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    if experiment.data.mock:
        raise experiment.error("mock data needs no preparing", "data.mock")
    if arguments.array is not None:
        return _submit(experiment, arguments)
    if arguments.dry_run:
        raise ConfigError("--dry-run applies only with --array")
    if arguments.part is not None:
        _prepare_part(experiment, arguments)
        return 0
    known, lines = dict[str, dict[str, Any]](), list[str]()
    for phase in each_phase(experiment):
        made = tokenizing.prepare_part(phase, 0, 1, only_remote=True) if _reads_urls(phase) else {}
        sources = find_sources(phase)
        new = tokenizing.prepare(sources, phase) | {prefix for prefix, now in made.items() if now}
        added = [each for each in sources.train + sources.eval if each.name + each.tokens.prefix not in known]
        known |= {each.name + each.tokens.prefix: _prepared(each, new) for each in added}
        lines += _account(replace(sources, train=added, eval=[]))[0] if added else []
    found = list(known.values())
    if arguments.json:
        print(json.dumps(found, indent=2))
        return 0
    rows = [
        (each["source"], f"{each['tokens']:,}", f"{each['documents']:,}", each["status"], _files(each))
        for each in found
    ]
    print_table(("source", "tokens", "documents", "status", "file"), rows, right=(1, 2))
    for line in lines:
        print(line.translate(_ESCAPED))
    return 0


def _reads_urls(experiment: Experiment) -> bool:
    keys = ("data.files", *experiment.eval_keys)
    return any(is_url(each.path) for key in keys for each in experiment.entries(key))


def _submit(experiment: Experiment, arguments: Namespace) -> int:
    if arguments.array < 1:
        raise ConfigError(f"--array: expected 1 or more; got {arguments.array}")
    if arguments.json:
        raise ConfigError("--json does not apply with --array")
    job = make_array_job(experiment, ["data", "prepare"], arguments.array)
    if arguments.dry_run:
        print(job.describe())
        return 0
    return job.run()


def _prepare_part(experiment: Experiment, arguments: Namespace) -> None:
    numbers = re.fullmatch(r"([0-9]+)/([0-9]+)", arguments.part)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise ConfigError(f"--part: expected I/N with I from 0 to N - 1, such as 0/8; got {arguments.part!r}")
    made: dict[str, bool] = {}
    for phase in each_phase(experiment):
        made = tokenizing.prepare_part(phase, int(numbers[1]), int(numbers[2])) | made
    shards = [{"prefix": prefix, "tokenized": now} for prefix, now in made.items()]
    summary = f"Part {arguments.part} is ready: {len(made):,} shard(s), {sum(made.values()):,} tokenized now."
    print(json.dumps(shards, indent=2) if arguments.json else summary)


def _prepared(source: Source, new: set[str]) -> dict[str, Any]:
    cache, shards = source.cache, source.tokens.all_shards
    headers = [each.header or describe(each.prefix, cache, cache.listed).header for each in shards]
    tokenized = sum(each.prefix in new for each in shards)
    return {
        "source": source.name,
        "tokens": sum(each.tokens for each in headers if each),
        "documents": sum(each.documents for each in headers if each),
        "status": "tokenized" if tokenized else "cached" if source.texts else "read directly",
        "prefix": shards[0].prefix if len(shards) == 1 else None,
        "shards": [each.prefix for each in shards],
        "tokenized_shards": tokenized,
    }


def _files(found: dict[str, Any]) -> str:
    if found["prefix"]:
        return shown(f"{found['prefix']}.bin")
    new = f", {found['tokenized_shards']:,} of them new" if found["tokenized_shards"] else ""
    return f"{len(found['shards']):,} shards in {shown(os.path.commonpath(found['shards']))}{new}"


def show(arguments: Namespace) -> None:
    experiment = load_experiment(arguments.file, arguments.overrides, backend=arguments.backend)
    if experiment.data.mock:
        raise experiment.error("mock data is random tokens, with nothing to show", "data.mock")
    if arguments.samples < 0:
        raise ConfigError(f"--samples: expected 0 or more; got {arguments.samples}")
    sources = find_sources(experiment)
    batches = tokenizing.prepared_batches(sources, experiment)
    tokenizer = (sources.tokenizer or load_tokenizer(experiment.data.tokenizer)).backend()
    lines, found = _account(sources)
    report: dict[str, Any] = {"rows": batches.train_rows, "tokens": batches.train_tokens, "sources": found}
    report["files"] = [
        {
            "entry": entry.name,
            "taken": [shown(path) for path in entry.paths],
            "passed_over": {shown(path): reason for path, reason in entry.passed_over.items()},
        }
        for entry in sources.entries
    ]
    if sources.chat:
        stored = [StoredSamples(source.tokens.prefix, experiment.objective) for source in sources.train]
        samples = (each[index] for each in stored for index in range(len(each.lengths)))
        lines.append(f"Rendered with {sources.chat.name.rstrip(',')}.")
    else:
        rows = (batches.train([index]) for index in itertools.count())
        samples = (Sample(row.targets[0], row.loss_mask[0]) for row in rows)
    first = list(itertools.islice(samples, arguments.samples))
    report["samples"] = [_runs(each, tokenizer) for each in first]
    if preferences := experiment.objective.preferences:
        report["answers"] = [_kind_of_answer(preferences, at, each) for at, each in enumerate(first)]
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    before, after = ("\x1b[1;32m", "\x1b[0m") if sys.stdout.isatty() else ("[[", "]]")
    for number, runs in enumerate(report["samples"], 1):
        trained, total = (
            sum(run["tokens"] for run in runs if run["trained"] or every) for every in (False, True)
        )
        kind = f" ({report['answers'][number - 1]})" if preferences else ""
        use = "scored for the KL estimate" if "mismatched" in kind else "trained"
        print(f"--- sample {number}{kind}: {total:,} tokens, {before}{trained:,} {use}{after}")
        texts = [run["text"].translate(_ESCAPED) for run in runs]
        print(
            *(
                before + text + after if run["trained"] else text
                for run, text in zip(runs, texts, strict=True)
            ),
            sep="",
        )
    length, count = experiment.data.seq_length, batches.train_rows
    filled = min(batches.train_tokens / count / length, 1)
    print(
        "---",
        *(line.translate(_ESCAPED) for line in lines),
        f"One pass is {count:,} row{'s' * (count > 1)} of {length:,} tokens, {filled:.0%} full.",
        sep="\n",
    )


def _kind_of_answer(preferences: str, index: int, sample: Sample) -> str:
    """A preference record is two samples in a row."""
    if preferences == "pairs":
        return "rejected" if index % 2 else "chosen"
    return "mismatched" if index % 2 else "good" if sample.per_sample["label"].item() else "bad"


def _account(sources: Sources) -> tuple[list[str], list[dict[str, Any]]]:
    """What became of the files and their records, in lines and as data."""
    lines, found = list(sources.notes), []
    for source in [each for each in sources.train + sources.eval if each.texts]:
        counts = source.counts()
        found.append({"source": source.name, **asdict(counts)})
        summary = f"{counts.total():,} document{'s' * (counts.total() != 1)}"
        if sources.chat:
            trained = found[-1]["trained_tokens"] = StoredSamples(source.tokens.prefix).count_trained()
            summary = (
                f"{counts.total():,} records: {counts.kept:,} kept whole, {counts.truncated:,} truncated, "
                f"{sum(counts.dropped.values()):,} dropped; {trained:,} trained tokens"
            )
        lines += [f"{source.name}: {summary}", *(f"  {loss}" for loss in counts.losses())]
        lines += [f"  not read, as metadata: {', '.join(counts.metadata)}"] * bool(counts.metadata)
    return lines, found


def _runs(sample: Sample, tokenizer: Any) -> list[dict[str, Any]]:
    """The stretches of a sample that are all trained, or all not."""
    cuts = np.flatnonzero(np.diff(sample.trained)) + 1
    return [
        {
            "text": tokenizer.decode(ids.tolist(), skip_special_tokens=False),
            "tokens": len(ids),
            "trained": bool(marks[0]),
        }
        for ids, marks in zip(np.split(sample.tokens, cuts), np.split(sample.trained, cuts), strict=True)
    ]
