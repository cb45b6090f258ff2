"""`primus export`."""

from argparse import Namespace
from pathlib import Path

from primus_core.config.layers import absolute
from primus_core.files import shown
from primus_core.run import export as exporting
from primus_core.run.checkpoints import pick


def export(arguments: Namespace) -> None:
    checkpoint = pick(absolute(arguments.run, Path.cwd()), arguments.step)
    target = absolute(arguments.to, Path.cwd())
    exporting.export(checkpoint, target, tokenizer=not arguments.no_tokenizer, merge=arguments.merge)
    adapter = checkpoint.experiment().lora and not arguments.merge
    print(f"Exported step {checkpoint.step} to {shown(target)}{' as a PEFT adapter' if adapter else ''}.")
