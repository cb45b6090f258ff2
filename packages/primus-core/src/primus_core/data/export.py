"""A run's tokenizer and chat template, in the files that transformers reads."""

import json
import shutil
from pathlib import Path

from primus_core.config.experiment import Experiment
from primus_core.data.chat import load_chat
from primus_core.data.tokenizer import TEMPLATE_FILES, load_tokenizer, write_byte_tokenizer
from primus_core.model.hub import TOKENIZER_FILES, fetch, fetch_json


def write_tokenizer(experiment: Experiment, folder: Path) -> list[int]:
    """Returns the ids that the run trained to end a turn, or in pretraining a document."""
    source = experiment.data.tokenizer
    pretraining = not experiment.objective.conversations
    tokenizer = load_tokenizer(source, documents=pretraining)
    if source == "bytes":
        write_byte_tokenizer(folder)
    else:
        for name in dict.fromkeys([*TOKENIZER_FILES, *(file for _, file in TEMPLATE_FILES)]):
            if path := fetch(source, name, required=False):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
        # Under a model's own class, transformers 5 keeps only the vocabulary of the tokenizer.json that was
        # trained with: SmolLM2's would no longer split off digits. Qwen's models get their class regardless.
        named = fetch_json(source, "tokenizer_config.json", required=False).get("tokenizer_class")
        if not str(named).startswith("Qwen"):
            _update_config(folder, tokenizer_class="PreTrainedTokenizerFast")
    if pretraining:
        return [tokenizer.eos]
    chat = load_chat(experiment.data, tokenizer)
    if chat.is_plain or experiment.data.chat_template:
        _replace_templates(folder, chat.template.source)
    return chat.stop_ids


def _replace_templates(folder: Path, template: str) -> None:
    """A server must find none of the tokenizer's own."""
    for _, file in TEMPLATE_FILES:
        (folder / file).unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    _update_config(folder, chat_template=None)


def _update_config(folder: Path, **changes: str | None) -> None:
    """None removes a key."""
    config = fetch_json(str(folder.absolute()), "tokenizer_config.json", required=False) | changes
    kept = {name: value for name, value in config.items() if value is not None or name not in changes}
    (folder / "tokenizer_config.json").write_text(json.dumps(kept, indent=2) + "\n")
