"""`primus export`."""

import sys
from argparse import Namespace
from pathlib import Path

from primus_core.checkpoint.scores import best_checkpoints
from primus_core.checkpoint.store import Checkpoint, complete_checkpoints, pick, read_record
from primus_core.config.plugins import require_plugins
from primus_core.errors import ConfigError
from primus_core.export import weights as exporting
from primus_core.files import shown
from primus_core.loading.assemble import use_plugins
from primus_core.settings.layers import absolute, override_layers

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def export(arguments: Namespace) -> None:
    use_plugins(override_layers([f"plugins={arguments.plugins or ''}"]))
    *others, checkpoint = _chosen(absolute(arguments.run, Path.cwd()), arguments.step, arguments.average)
    require_plugins(read_record(checkpoint.path)["experiment"].get("plugins", ()), checkpoint.run)
    target, tokenizer = absolute(arguments.to, Path.cwd()), arguments.tokenizer
    if tokenizer and tokenizer != "bytes" and (folder := absolute(tokenizer, Path.cwd())).exists():
        tokenizer = str(folder)
    notes = exporting.export(
        checkpoint,
        target,
        tokenizer=tokenizer or not arguments.no_tokenizer,
        merge=arguments.merge,
        dtype=_DTYPES.get(arguments.dtype),
        mean_with=others,
    )
    adapter = checkpoint.experiment().lora and not arguments.merge
    steps = ", ".join(str(each.step) for each in (*others, checkpoint))
    what = f"the mean of steps {steps}" if others else f"step {steps}"
    print(f"Exported {what} to {shown(target)}{' as a PEFT adapter' if adapter else ''}.")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


def _chosen(run: Path, steps: list[int] | str | None, count: int | None) -> list[Checkpoint]:
    """In the order of their steps."""
    if isinstance(steps, str):
        return sorted(best_checkpoints(run, count or 1), key=lambda each: each.step)
    named = [pick(run, step) for step in sorted(set(steps))] if steps else [pick(run, None)]
    if not count:
        return named
    if len(named) > 1:
        raise ConfigError("--step names the checkpoints to average already. Leave --average out.")
    (last,) = named
    found = [*(each for each in complete_checkpoints(last.run) if each.step < last.step), last]
    if len(found) < count:
        raise ConfigError(
            f"--average: up to step {last.step}, {shown(last.run)} has only the checkpoints of step "
            f"{', '.join(str(each.step) for each in found)}. checkpoint.keep says how many a run keeps."
        )
    return found[-count:]
