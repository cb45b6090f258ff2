"""A run's tokenizer and chat template, in the files that transformers reads."""

import shutil
from pathlib import Path

from primus_core.config.experiment import Experiment
from primus_core.data.chat import load_chat
from primus_core.data.tokenizer import load_tokenizer, write_byte_tokenizer
from primus_core.model.hub import TOKENIZER_FILES, fetch


def write_tokenizer(experiment: Experiment, folder: Path) -> list[int]:
    """Returns the ids that the run trained to end a turn, or in pretraining a document."""
    source = experiment.data.tokenizer
    tokenizer = load_tokenizer(source)
    if source == "bytes":
        write_byte_tokenizer(folder)
    else:
        for name in TOKENIZER_FILES:
            if path := fetch(source, name, required=False):
                shutil.copyfile(path, folder / name)
    if experiment.train.task == "pretrain":
        return [tokenizer.eos]
    chat = load_chat(experiment.data, tokenizer)
    if chat.is_plain:
        (folder / "chat_template.jinja").write_text(chat.template.source)
    return chat.stop_ids
