"""From the entries of `data.files` to token files, cached by content."""

import hashlib
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus_core.config.data import Data
from primus_core.config.experiment import Experiment
from primus_core.config.objective import SFT, Objective
from primus_core.data.chat import Chat, load_chat
from primus_core.data.columns import choices_in
from primus_core.data.entries import Entry, list_entries
from primus_core.data.records import format_of
from primus_core.data.token_files import Tokens
from primus_core.data.tokenizer import Tokenizer, load_tokenizer
from primus_core.digests import digest_of, file_digest
from primus_core.errors import ConfigError
from primus_core.files import cache_root, shown, write_whole

# Of the files' format, and part of the cache's path.
CACHE_VERSION = 1
# Part of each entry's key. A change to the tokens that a file gives needs a new one.
_READING = 2


@dataclass(frozen=True)
class Source:
    name: str
    tokens: Tokens
    texts: tuple[Path, ...] = ()
    """The files that the tokens are made from; none when the user brought tokens."""
    content: str | None = None
    """A hash of those files and of the user's choice of what to read from them. Checkpoints record it, so it
    must not change with their paths or with the version of Primus."""
    text_field: str = "text"
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    eval: list[Source]
    tokenizer: Tokenizer | None
    chat: Chat | None = None
    """For an objective that reads conversations."""
    entries: Sequence[Entry] = ()

    @property
    def notes(self) -> Sequence[str]:
        """The files that were taken, and those that were passed over."""
        return [note for entry in self.entries for note in entry.notes()]


def find_sources(experiment: Experiment) -> Sources:
    """Work out where the tokens are or will be. Reads the files to hash them, and tokenizes nothing."""
    data = experiment.data
    if data.mock:
        return Sources([], [], None)
    cache = (Path(data.cache) if data.cache else cache_root() / "tokens") / f"v{CACHE_VERSION}"
    train = list_entries(experiment, "data.files") or [
        Entry("Python's documentation", [_builtin_text(cache, data.text_field)], None, data.text_field)
    ]
    held = list_entries(experiment, "data.eval_files")
    for entry in held:
        entry.name += " (to evaluate on)" * any(each.name == entry.name for each in train)
    digests = {
        path: file_digest(path, cache)
        for each in train + held
        for path in each.paths
        if path.suffix != ".idx"
    }
    _keep_apart(experiment, train, held, digests)
    objective, model = experiment.objective, experiment.model
    tokenizer = (
        _checked_tokenizer(experiment, documents=bool(digests) and not objective.conversations)
        if digests or data.mask_eos
        else None
    )
    chat = load_chat(data, tokenizer) if tokenizer and objective.conversations else None
    # What decides the tokens, beside the files, the tokenizer and the entry's own settings.
    recipe: Any = (
        [chat.fingerprint, data.seq_length, data.overlong, model.vocab_size, bool(model.rope_sections)]
        if chat
        else [tokenizer and tokenizer.eos, model.vocab_size > 2**16]
    )
    if chat and (reading := _reading(objective)) != _reading(SFT):  # SFT's keys do not name it
        recipe += [reading, inspect.getsource(sys.modules[objective.split.__module__])]

    def sources(entry: Entry) -> list[Source]:
        texts = tuple(path for path in entry.paths if path in digests)
        prefixes = [str(path.with_suffix("")) for path in entry.paths if path not in digests]
        if entry.weight and len(prefixes) + bool(texts) > 1:
            raise experiment.error(
                f"{entry.name} matches several token files. Give each its own weight, or leave the weights out.",
                "data.files",
            )
        found = [Source(shown(prefix), Tokens(prefix, entry.weight)) for prefix in prefixes]
        if texts and tokenizer:
            contents = [(format_of(path), digests[path]) for path in texts]
            key = digest_of(
                [
                    _READING,
                    tokenizer.fingerprint,
                    recipe,
                    entry.text_field,
                    sorted(entry.fields.items()),
                    contents,
                ]
            )
            content = digest_of(
                [entry.text_field, [digests[path] for path in texts], *_choices(data, entry, chat)]
            )
            tokens = Tokens(str(cache / key[:32]), entry.weight)
            found.append(Source(entry.name, tokens, texts, content, entry.text_field, entry.fields))
        return found

    return Sources(
        [source for entry in train for source in sources(entry)],
        [source for entry in held for source in sources(entry)],
        tokenizer,
        chat,
        train + held,
    )


def _reading(objective: Objective) -> list[Any]:
    return [objective.split.__qualname__, objective.group_size, objective.per_token, objective.per_sample]


def _choices(data: Data, entry: Entry, chat: Chat | None) -> list[tuple[str, Any]]:
    """Only those that the user made, so that a new setting leaves the hashes in stored runs true."""
    choices = {
        "fields": choices_in(entry.fields),
        "chat_template": chat and data.chat_template and chat.template.source,
        "template_options": sorted(data.template_options.items()),
        "drop": data.overlong == "drop",
    }
    return [(name, choice) for name, choice in choices.items() if choice]


def _keep_apart(
    experiment: Experiment, train: list[Entry], held: list[Entry], digests: dict[Path, str]
) -> None:
    """Nothing that is evaluated on is trained on, under its own name or as a copy."""

    def identity(path: Path) -> str | Path:
        return digests.get(path) or path.resolve()

    evaluated = {identity(path) for entry in held for path in entry.paths}
    for entry in train:
        entry.pass_over({path: "in data.eval_files" for path in entry.paths if identity(path) in evaluated})
        if not entry.paths and (entry.weight or not any(each.paths for each in train)):
            raise experiment.error(
                f"all of {entry.name} is in data.eval_files, and so cannot be trained on. Name other files "
                "there, or none to hold out a share.",
                *("data.eval_files", "data.files"),
            )
    if held or not (experiment.data.held_out and experiment.eval.steps):
        return
    # Each entry holds out its own end, which another entry with that file among others would train on.
    ends = {entry.paths[-1]: entry for entry in train if entry.paths[-1] in digests}
    for other in train:
        for path in other.paths:
            if path in ends and ends[path].paths != other.paths:
                raise experiment.error(
                    f"the end of {shown(path)} is held out of {ends[path].name}, and {other.name} would "
                    "train on it. Name the file in one entry, or give data.eval_files.",
                    "data.files",
                )


def _checked_tokenizer(experiment: Experiment, *, documents: bool) -> Tokenizer:
    try:
        tokenizer = load_tokenizer(experiment.data.tokenizer, documents=documents)
    except ConfigError as error:
        hint = "data.tokenizer takes `bytes`, or a Hugging Face folder or id."
        raise experiment.error(f"{str(error).rstrip('.')}. {hint}", "data.tokenizer") from error
    if tokenizer.vocab_size > experiment.model.vocab_size:
        raise experiment.error(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, and the model's vocabulary only "
            f"{experiment.model.vocab_size:,}. Set model.vocab_size to {tokenizer.vocab_size} or more.",
            *("data.tokenizer", "model.vocab_size"),
        )
    return tokenizer


def _builtin_text(cache: Path, field: str) -> Path:
    from pydoc_data.topics import topics

    text = "".join(json.dumps({field: topics[name]}) + "\n" for name in sorted(topics))
    path = cache / f"pydoc-{hashlib.sha256(text.encode()).hexdigest()[:16]}.jsonl"
    if not path.exists() or path.stat().st_size != len(text):
        write_whole(path, text)
    return path
