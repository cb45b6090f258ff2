"""What a checkpoint says of its run. For version 1, which recorded only names, it is worked out from those."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from primus_core.checkpoint.comparison import (
    Described,
    identified_sources,
    initial_digests,
    initial_files,
)
from primus_core.checkpoint.identity import DataSource, Identity
from primus_core.checkpoint.store import RECORD, Checkpoint, read_record
from primus_core.config.experiment import Experiment
from primus_core.data.cursor import Cursor
from primus_core.data.prepare import prepared_batches
from primus_core.data.shards import open_tokens
from primus_core.data.sources import Source, Sources
from primus_core.data.token_files import Tokens
from primus_core.digests import sampled_digest
from primus_core.errors import ConfigError
from primus_core.events import FILE as EVENTS
from primus_core.events import Event, read_events
from primus_core.files import shown
from primus_core.model.hub import split_revision, weights_digest

_NAMES = [("model", "from"), *(("data", key) for key in ("tokenizer", "dataset", "files", "eval_files"))]


@dataclass(frozen=True)
class Recorded(Described):
    cursor: Cursor
    tokens: int
    """Trained on so far."""


def recorded_identity(checkpoint: Checkpoint) -> Identity:
    """Empty for version 1."""
    return TypeAdapter(Identity).validate_python(read_record(checkpoint.path).get("identity", {}))


def recorded(checkpoint: Checkpoint, now: Experiment) -> Recorded:
    record = read_record(checkpoint.path)
    if record["version"] == 1:
        return _from_version_1(checkpoint, now)
    cursor = TypeAdapter(Cursor).validate_python(record["cursor"])
    return Recorded(checkpoint.experiment(), recorded_identity(checkpoint), cursor, record["tokens"])


def check_base(checkpoint: Checkpoint) -> None:
    """An adapter means nothing on other weights than it was trained on."""
    saved, trained_on = checkpoint.experiment(), recorded_identity(checkpoint).weights.get("model.from")
    base = saved.model.from_
    if saved.lora and base and trained_on and Path(base).is_dir() and weights_digest(base) != trained_on:
        raise ConfigError(
            f"{shown(base)} now holds other weights than the adapter of {shown(checkpoint.run)} was trained on. "
            "Put those back under that name."
        )


def same_tokens(before: str, after: Source, experiment: Experiment) -> bool | None:
    """By samples of them. None when the cache no longer has the earlier ones."""
    if Path(before).name == Path(after.tokens.prefix).name:
        return True
    if not (Path(before + ".bin").exists() and Path(before + ".idx").exists()):
        return None
    masks = [Path(each + ".mask") for each in (before, after.tokens.prefix)]
    if all(map(Path.exists, masks)) and sampled_digest(masks[0]) != sampled_digest(masks[1]):
        return False
    old, new = open_tokens([Tokens(before), after.tokens], experiment.data)
    return len(old) == len(new) and old.sampled_digest() == new.sampled_digest()


def _from_version_1(checkpoint: Checkpoint, now: Experiment) -> Recorded:
    saved, samples = _relocated(checkpoint.experiment(), now), checkpoint.samples
    cursor = Cursor(samples, samples)
    try:
        sources, identity = identified_sources(saved)
    except ConfigError:  # its files are gone, and this run names others
        names = [each if isinstance(each, str) else each.path for each in saved.data.files]
        identity = Identity(
            tuple(DataSource(name, name, None, "") for name in names or [str(saved.data.dataset)])
        )
    else:
        if {each.content for each in identity.data} & {
            each.content for each in identified_sources(now)[1].data
        }:
            cursor, identity = _read_so_far(checkpoint, saved, sources, identity)
    base = saved.model.from_
    if base and now.model.from_ and initial_files(saved) != initial_files(now) and Path(base).is_dir():
        identity = replace(identity, weights=initial_digests(saved))
    return Recorded(saved, identity, cursor, samples * saved.data.seq_length)


def _read_so_far(
    checkpoint: Checkpoint, saved: Experiment, sources: Sources, identity: Identity
) -> tuple[Cursor, Identity]:
    """A file counts as replaced when it is newer than the checkpoint and gives other tokens than it did."""
    batches = prepared_batches(sources, saved)
    started, data = _last_start(checkpoint), list(identity.data)
    earlier = [each["prefix"] for each in started["plan"]["train_tokens"]] if started else []
    recounted = bool(started) and started["data"]["train_tokens"] != batches.train_tokens
    written = (checkpoint.path / RECORD).stat().st_mtime
    for number, source in enumerate(sources.train if started else []):
        prefix = earlier[number] if len(earlier) == len(data) else ""
        # A folder's own time shows that a file was taken out of it.
        folders = {path.parent for path in source.texts if Path(source.name).is_dir()}
        files = [*source.texts, *folders] or [Path(source.tokens.prefix + ".bin")]
        differs = recounted or same_tokens(prefix, source, saved) is False
        replaced = differs and any(path.exists() and path.stat().st_mtime > written for path in files)
        data[number] = replace(data[number], tokens=prefix, content="" if replaced else data[number].content)
    cursor = batches.pooled_cursor(checkpoint.samples)
    kept = [each for each in cursor.positions if {*each.sources} <= {source.content for source in data}]
    return replace(cursor, positions=tuple(kept)), replace(identity, data=tuple(data))


def _last_start(checkpoint: Checkpoint) -> Event:
    """The `run_started` event of the attempt that saved it."""
    started: Event = {}
    found: Event = {}
    for event in read_events(checkpoint.run) if (checkpoint.run / EVENTS).exists() else []:
        started = event if event["kind"] == "run_started" else started
        found = started if event["kind"] == "checkpoint" and event["step"] == checkpoint.step else found
    return found


def _relocated(saved: Experiment, now: Experiment) -> Experiment:
    """A path that is gone stands for the one of the same name in this run, and a Hub id for its commit here."""
    values, current = saved.to_dict(), now.to_dict()
    for section, key in _NAMES:
        listed = current[section][key] if isinstance(current[section][key], list) else [current[section][key]]
        places = [each["path"] if isinstance(each, dict) else each for each in listed if each]
        values[section][key] = _moved(values[section][key], places)
    values["data"]["cache"] = now.data.cache
    return Experiment.from_dict(values)


def _moved(value: Any, places: list[str]) -> Any:
    if isinstance(value, list):
        return [_moved(each, places) for each in value]
    if isinstance(value, dict):
        return value | {"path": _moved(value["path"], places)}
    if not value or value in places or (Path(value).is_absolute() and Path(value).exists()):
        return value
    if Path(value).is_absolute():
        return next((each for each in places if Path(each).name == Path(value).name), value)
    return next((each for each in places if split_revision(each)[0] == value), value)
