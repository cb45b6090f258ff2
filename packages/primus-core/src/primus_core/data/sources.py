"""From the entries of `data.files` to token files, cached by content."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from primus_core.backend.plan import Tokens
from primus_core.config.experiment import Experiment
from primus_core.data.chat import Chat
from primus_core.data.entries import list_entries
from primus_core.data.records import format_of
from primus_core.data.tokenizer import Tokenizer, load_tokenizer
from primus_core.errors import ConfigError
from primus_core.files import cache_root, shown, write_whole

# Part of the cache's path. A change to what tokenizing produces needs a new one.
CACHE_VERSION = 1


@dataclass(frozen=True)
class Source:
    name: str
    tokens: Tokens
    texts: tuple[Path, ...] = ()
    """The files that the tokens are made from; none when the user brought tokens."""
    content: str | None = None
    """A hash of those files and of the user's choice of what to read from them. Checkpoints record it, so it
    must not change with their paths or with the version of Primus."""


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    eval: list[Source]
    tokenizer: Tokenizer | None
    chat: Chat | None = None
    """Under `train.task: sft`."""
    notes: Sequence[str] = ()
    """The files that were taken, and those that were passed over."""


def find_sources(experiment: Experiment) -> Sources:
    """Work out where the tokens are or will be. Reads the files to hash them, and tokenizes nothing."""
    data = experiment.data
    if data.mock:
        return Sources([], [], None)
    cache = (Path(data.cache) if data.cache else cache_root() / "tokens") / f"v{CACHE_VERSION}"
    train = list_entries(experiment, "data.files") or [
        ("Python's documentation", [_builtin_text(cache, data.text_field)], None)
    ]
    held = list_entries(experiment, "data.eval_files")
    has_text = any(path.suffix != ".idx" for _, paths, _ in train + held for path in paths)
    tokenizer = _checked_tokenizer(experiment) if has_text or data.mask_eos else None
    chat = Chat(data.tokenizer, tokenizer) if tokenizer and experiment.train.task == "sft" else None
    model = experiment.model
    # What decides the tokens, beside the files and the tokenizer.
    recipe = (
        [chat.fingerprint, data.seq_length, model.vocab_size, bool(model.rope_sections)]
        if chat
        else data.text_field
    )

    def sources(name: str, paths: list[Path], weight: float | None) -> list[Source]:
        texts = tuple(path for path in paths if path.suffix != ".idx")
        prefixes = [str(path.with_suffix("")) for path in paths if path.suffix == ".idx"]
        if weight and len(prefixes) + bool(texts) > 1:
            raise experiment.error(
                f"{name} matches several token files. Give each its own weight, or leave the weights out.",
                "data.files",
            )
        found = [Source(shown(prefix), Tokens(prefix, weight)) for prefix in prefixes]
        if texts and tokenizer:
            contents = [(format_of(path), _digest(path, cache)) for path in texts]
            key = hashlib.sha256(json.dumps([tokenizer.fingerprint, recipe, contents]).encode())
            chosen = [data.text_field, [digest for _, digest in contents]]
            content = hashlib.sha256(json.dumps(chosen).encode()).hexdigest()
            found.append(Source(name, Tokens(str(cache / key.hexdigest()[:32]), weight), texts, content))
        return found

    return Sources(
        [source for entry in train for source in sources(*entry)],
        [source for entry in held for source in sources(*entry)],
        tokenizer,
        chat,
    )


def _checked_tokenizer(experiment: Experiment) -> Tokenizer:
    try:
        tokenizer = load_tokenizer(experiment.data.tokenizer)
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


def _digest(path: Path, cache: Path) -> str:
    """The hash of a file's content. That of a large file is remembered until the file is touched."""
    try:
        stat = path.stat()
        stamp = f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        memo = cache / "digests" / hashlib.sha256(stamp.encode(errors="surrogateescape")).hexdigest()
        if memo.exists():
            return memo.read_text()
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"{shown(path)}: cannot read this file: {error.strerror}") from error
    if stat.st_size > 2**24:
        write_whole(memo, digest)
    return digest


def _builtin_text(cache: Path, field: str) -> Path:
    from pydoc_data.topics import topics

    text = "".join(json.dumps({field: topics[name]}) + "\n" for name in sorted(topics))
    path = cache / f"pydoc-{hashlib.sha256(text.encode()).hexdigest()[:16]}.jsonl"
    if not path.exists():
        write_whole(path, text)
    return path
