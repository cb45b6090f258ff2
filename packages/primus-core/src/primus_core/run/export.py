"""A checkpoint as a Hugging Face folder: a model, or a PEFT adapter."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from primus_core.backend.registry import require_backend
from primus_core.config.experiment import Experiment
from primus_core.config.lora import Lora
from primus_core.data.chat import Chat
from primus_core.data.tokenizer import load_tokenizer, write_byte_tokenizer
from primus_core.errors import ConfigError
from primus_core.files import shown
from primus_core.model.adapter_weights import merged, write_peft
from primus_core.model.description import Model
from primus_core.model.hub import TOKENIZER_FILES, fetch, fetch_json
from primus_core.model.huggingface import to_config
from primus_core.model.lora import adapter_shapes
from primus_core.model.weights import Weights, base_weights, write_weights
from primus_core.run.checkpoints import Checkpoint, verify
from primus_core.run.recorded import check_base


def export(checkpoint: Checkpoint, target: Path, *, tokenizer: bool = True, merge: bool = False) -> None:
    """`target` appears whole or not at all. A LoRA run gives a PEFT adapter, unless it is merged."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{shown(target)} already exists and is not empty. Choose another folder.")
    verify(checkpoint)
    check_base(checkpoint)
    experiment = checkpoint.experiment()
    model, lora = experiment.model, experiment.lora
    if merge and not lora:
        raise ConfigError("--merge: this run trained whole weights, so it has no adapter to merge")
    if lora and not merge and not model.from_:
        raise ConfigError("this adapter was trained on drawn weights, which PEFT cannot load. Add --merge.")
    config = to_config(model)
    weights = require_backend(experiment.backend).export(checkpoint, model)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        if tokenizer:
            config |= _write_tokenizer(experiment, draft)
        if lora and not merge:
            _write_adapter(draft, model, lora, weights)
        else:
            if lora:
                base = base_weights(model, experiment.train.seed)
                assert base
                weights = merged(base, weights, adapter_shapes(model, lora.rank, lora.targets), lora.scale)
            _write_json(draft / "config.json", config | {"torch_dtype": write_weights(draft, model, weights)})
        draft.replace(target)


def _write_adapter(folder: Path, model: Model, lora: Lora, adapter: Weights) -> None:
    alpha = lora.alpha or lora.scale * lora.rank
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.from_,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "inference_mode": True,
    }
    write_peft(folder, model, adapter, adapter_shapes(model, lora.rank, lora.targets), settings)


def _write_tokenizer(experiment: Experiment, folder: Path) -> dict[str, Any]:
    """Returns the special ids that belong in `config.json`."""
    source = experiment.data.tokenizer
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
    if experiment.train.task == "sft":
        _write_chat(Chat(source, tokenizer), tokenizer.eos, folder)
    return {"eos_token_id": tokenizer.eos, "bos_token_id": tokenizer.bos[0] if tokenizer.bos else None}


def _write_chat(chat: Chat, eos: int, folder: Path) -> None:
    """The template that was trained with, and generation settings that stop at the end of a turn."""
    if chat.is_plain:
        (folder / "chat_template.jinja").write_text(chat.template.source)
    settings = fetch_json(str(folder.absolute()), "generation_config.json", required=False)
    stops = eos if (named := settings.get("eos_token_id")) is None else named
    end = chat.tokenizer.token_to_id(chat.template.end_of_turn) if chat.template.end_of_turn else eos
    stops = dict.fromkeys([*(stops if isinstance(stops, list) else [stops]), end])
    _write_json(folder / "generation_config.json", settings | {"eos_token_id": list(stops)})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
