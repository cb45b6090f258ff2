"""A checkpoint as a Hugging Face folder."""

import json
import shutil
import tempfile
from pathlib import Path

from primus_core.backend.registry import require_backend
from primus_core.data.tokenizer import load_tokenizer, write_byte_tokenizer
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.model.hub import TOKENIZER_FILES, fetch
from primus_core.model.huggingface import to_config
from primus_core.model.weights import write_weights
from primus_core.run.checkpoints import Checkpoint
from primus_core.run.pickles import check_index


def export(checkpoint: Checkpoint, target: Path, *, tokenizer: bool = True) -> None:
    """`target` appears whole or not at all."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{shown(target)} already exists and is not empty. Choose another folder.")
    check_index(checkpoint.path)
    experiment = checkpoint.experiment()
    config = to_config(experiment.model)
    backend = require_backend(experiment.backend)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        if tokenizer:
            config |= _write_tokenizer(experiment.data.tokenizer, draft)
        dtype = write_weights(draft, experiment.model, backend.export(checkpoint, experiment.model))
        (draft / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype}, indent=2) + "\n")
        draft.replace(target)


def _write_tokenizer(source: str, folder: Path) -> dict[str, int | None]:
    """Returns the special ids that belong in `config.json`."""
    try:
        tokenizer = load_tokenizer(source)
    except ConfigError as error:
        raise ConfigError(f"the run's tokenizer: {error}. --no-tokenizer exports without it.") from error
    if source == "bytes":
        write_byte_tokenizer(folder)
    else:
        for name in TOKENIZER_FILES:
            if path := fetch(source, name, required=False):
                shutil.copyfile(path, folder / name)
    return {"eos_token_id": tokenizer.eos, "bos_token_id": tokenizer.bos[0] if tokenizer.bos else None}
