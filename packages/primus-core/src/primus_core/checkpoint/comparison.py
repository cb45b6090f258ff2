"""Working out a run's identity, and how it differs from a checkpoint's."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from primus_core.checkpoint.identity import DataSource, Identity
from primus_core.checkpoint.store import INITIAL
from primus_core.config.experiment import Experiment
from primus_core.data.shards import shard_digests
from primus_core.data.sources import Source, Sources, find_sources
from primus_core.digests import digest_of, each_in_parallel
from primus_core.files import shown
from primus_core.model.hub import weights_digest
from primus_core.settings.dotted import flatten

# Names, which are compared by content, and what only says where or how fast the work is done.
_BY_CONTENT = (
    "model.from",
    "lora.from",
    "distill.teacher",
    "data.files",
    "data.dataset",
    "data.tokenizer",
    "data.chat_template",
)
_NO_EFFECT = (
    "data.cache",
    "data.download_cache",
    "data.download_cache_gib",
    "data.eval_files",
    "model.preset",
)


@dataclass(frozen=True)
class Described:
    experiment: Experiment
    identity: Identity


def identified_sources(experiment: Experiment) -> tuple[Sources, Identity]:
    """The data, with each source's content named. Token files are only sampled, whatever their size."""
    sources = find_sources(experiment)
    total, seen = sum(each.tokens.weight or 0 for each in sources.train), Counter[str]()
    train, data = [], []
    contents = each_in_parallel(
        _content, sources.train, local=not any(each.remote for each in sources.entries)
    )
    for source, (digest, files) in zip(sources.train, contents, strict=True):
        content = digest[:32] + "+" * seen[digest]  # an entry that stands twice is two sources
        seen[digest] += 1
        train.append(replace(source, tokens=replace(source.tokens, content=content)))
        share = round(source.tokens.weight / total, 12) if source.tokens.weight else None
        short = tuple(each[:12] for each in files)
        data.append(DataSource(source.name, content, share, source.tokens.prefix, short))
    tokenized = sources.tokenizer and any(each.texts for each in sources.train)
    tokenizer = sources.tokenizer.fingerprint if sources.tokenizer and tokenized else None
    return replace(sources, train=train), Identity(tuple(data), tokenizer)


def _content(source: Source) -> tuple[str, Sequence[str]]:
    """Its digest, and that of each of its files."""
    if source.content:
        return source.content, source.digests
    if len(shards := source.tokens.all_shards) == 1:
        file, content = shard_digests(shards[0], source.cache, alone=True)
        return content, [file]
    files = each_in_parallel(lambda shard: shard_digests(shard, source.cache, alone=False)[0], shards)
    return digest_of(files), files


def initial_files(experiment: Experiment) -> dict[str, str]:
    """The folders or ids that the initial weights come from, by key."""
    named = {"model.from": experiment.model.from_, "lora.from": experiment.lora and experiment.lora.from_}
    named["distill.teacher"] = experiment.distill.teacher if experiment.distill else None
    return {key: source for key, source in named.items() if source}


def _always_read(experiment: Experiment) -> set[str]:
    """The keys whose weights no checkpoint replaces."""
    if experiment.objective.reference:
        return {"model.from", "lora.from"}
    return {"distill.teacher", *["model.from"] * bool(experiment.lora)}


def initial_digests(experiment: Experiment, before: Described | None = None) -> dict[str, str]:
    """Downloads what a run needs, and not the weights that its checkpoint has replaced."""
    found = {}
    earlier = initial_files(before.experiment) if before else {}
    for key, source in initial_files(experiment).items():
        if Path(source).parent.name == INITIAL and not Path(source).exists():
            continue  # not copied yet, and named for the run and step that it comes from
        needed = key in _always_read(experiment)
        if needed or earlier.get(key) != source or any(Path(source).glob("*.safetensors")):
            found[key] = weights_digest(source)
        elif before and key in before.identity.weights:
            found[key] = before.identity.weights[key]
    return found


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    old, new = ({k: v for k, v in flatten(each).items() if v != {}} for each in (before, after))
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key} {json.dumps(old.get(key))} -> {json.dumps(new.get(key))}" for key in changed]


def changed_settings(before: Experiment, after: Experiment, sections: tuple[str, ...]) -> list[str]:
    def settings(experiment: Experiment) -> dict[str, Any]:
        values = flatten({name: experiment.to_dict().get(name) or {} for name in sections})
        return {key: value for key, value in values.items() if key not in (*_BY_CONTENT, *_NO_EFFECT)}

    return changes(settings(before), settings(after))


def tensor_changes(before: Experiment, after: Experiment) -> list[str]:
    """Those after which a checkpoint cannot be loaded, or means something else."""

    def tensors(experiment: Experiment) -> dict[str, Any]:
        model, lora = experiment.model, experiment.lora
        adapter = lora and {
            "rank": lora.rank,
            "expert_rank": None if lora.expert_rank == lora.rank else lora.expert_rank,
            "alpha": lora.scale * lora.rank,
            "targets": sorted(set(lora.targets)),
            "tokens": lora.tokens or (),
            "train": lora.train,
            "quantize": lora.quantize,
        }
        # A LoRA checkpoint holds no frozen weights, so these must come out the same again.
        drawn = {"train.seed": experiment.train.seed} if lora and not model.from_ else {}
        tower = {"train.vision_tower": experiment.train.vision_tower}
        return {"model": model.architecture(), "lora": adapter or {}, **drawn, **tower}

    return changes(tensors(before), tensors(after))


def origin_changes(before: Described, after: Described, *, branch: bool) -> list[str]:
    """Of the initial weights and the tokenizer, which a branch keeps too. It need not name the weights again."""
    found = []
    old, new = initial_files(before.experiment), initial_files(after.experiment)
    for key in old | new:
        digests = before.identity.weights.get(key), after.identity.weights.get(key)
        same = digests[0] == digests[1] if all(digests) else old.get(key) == new.get(key)
        unneeded = branch and key not in new and key not in _always_read(after.experiment)
        if not (same or unneeded or (branch and key == "distill.teacher")):
            found.append(_renamed(key, old.get(key), new.get(key)))
    tokenizers = before.identity.tokenizer, after.identity.tokenizer
    if all(tokenizers) and tokenizers[0] != tokenizers[1]:
        found.append(
            _renamed("data.tokenizer", *(each.experiment.data.tokenizer for each in (before, after)))
        )
    return found


def course_changes(before: Described, after: Described) -> list[str]:
    """The rest of a run's identity, which a branch may change."""

    def settings(experiment: Experiment) -> dict[str, Any]:
        model, data, train = experiment.model, experiment.data, experiment.train
        drawn = set() if model.from_ else {"init", "init_std"}
        held = 0.0 if data.eval_files or data.mock else data.held_out
        return {
            "model": model.model_dump(
                mode="json", include={"norm_eps", "rope_theta", "rope_scaling", *drawn}
            ),
            "distill.data": experiment.distill and experiment.distill.data,
            "train": {"task": train.task, "seed": train.seed},
            "data": {"mock": data.mock, "seq_length": data.seq_length, "packing": data.packing},
            "data.held_out (0 beside data.eval_files)": held,
        }

    old, new = settings(before.experiment), settings(after.experiment)
    if bool(before.experiment.model.from_) != bool(after.experiment.model.from_):
        new["model"] |= {key: old["model"].get(key) for key in ("init", "init_std")}
    return changes(old, new) + _data_changes(before.identity, after.identity)


def _data_changes(before: Identity, after: Identity) -> list[str]:
    old, new = ({each.content: each for each in identity.data} for identity in (before, after))
    gone, added = ([a[key].name for key in a if key not in b] for a, b in ((old, new), (new, old)))
    kinds = {
        "has other content, or is read in another way": [name for name in added if name in gone],
        "is new": [name for name in added if name not in gone],
        "is gone": [name for name in gone if name not in added],
    }
    found = [f"data: {_some(names)} {what}" for what, names in kinds.items() if names]
    if not found and before.mix != after.mix:
        mixes = (
            _some([each.name + (f" {each.share:.4g}" if each.share else "") for each in identity.data])
            for identity in (before, after)
        )
        found.append("data: the mix " + " -> ".join(mixes))
    return found


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if names[4:] else "")


def _renamed(key: str, old: str | None, new: str | None) -> str:
    if old and old == new:
        return f"{key}: {shown(old)} now has other content"
    return f"{key} " + " -> ".join(shown(each) if each else "null" for each in (old, new))
