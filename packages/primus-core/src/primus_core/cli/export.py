"""`primus export`."""

import sys
from argparse import Namespace
from pathlib import Path

from primus_core.checkpoint.store import pick
from primus_core.export import weights as exporting
from primus_core.files import shown
from primus_core.settings.layers import absolute

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def export(arguments: Namespace) -> None:
    checkpoint = pick(absolute(arguments.run, Path.cwd()), arguments.step)
    target, tokenizer = absolute(arguments.to, Path.cwd()), arguments.tokenizer
    if tokenizer and tokenizer != "bytes" and (folder := absolute(tokenizer, Path.cwd())).exists():
        tokenizer = str(folder)
    notes = exporting.export(
        checkpoint,
        target,
        tokenizer=tokenizer or not arguments.no_tokenizer,
        merge=arguments.merge,
        dtype=_DTYPES.get(arguments.dtype),
    )
    adapter = checkpoint.experiment().lora and not arguments.merge
    print(f"Exported step {checkpoint.step} to {shown(target)}{' as a PEFT adapter' if adapter else ''}.")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
