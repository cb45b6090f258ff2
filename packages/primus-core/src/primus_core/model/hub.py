"""Files from a Hugging Face folder, `id` or `id@revision`. Those of an id all come from one commit."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from primus_core.digests import digest_of, each_in_parallel, file_digest
from primus_core.errors import ConfigError
from primus_core.files import decode_stream, shown

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
INDEX = "model.safetensors.index.json"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_commits: dict[tuple[str, str], str] = {}
"""By cache folder and source. Another program may move the cache's branch while this one reads."""
_absent: dict[tuple[str, str], bool] = {}
"""Optional files that were not found, by commit and name, and whether the Hub itself said so."""


class _Unreachable(ConfigError):
    """The Hub did not answer, so a file that the cache lacks may or may not exist."""


def split_revision(source: str) -> tuple[str, str | None]:
    name, _, revision = (source, "", "") if Path(source).is_absolute() else source.partition("@")
    return name, revision or None


def at_commit(source: str) -> str:
    """`id@commit` for an id that has been fetched from, and anything else as it is."""
    commit = None if Path(source).is_absolute() else _commit(source)
    return f"{split_revision(source)[0]}@{commit}" if commit else source


def fetch(source: str, name: str, *, required: bool = True) -> Path | None:
    """The path of one file, downloaded unless it is local or cached."""
    if Path(source).is_absolute():
        if not Path(source).is_dir():
            raise ConfigError(f"there is no folder {shown(source)}")
        found = Path(source, name) if Path(source, name).exists() else None
    else:
        found = _from_hub(source, name, required)
    if found is None and required:
        raise ConfigError(f"{shown(source)} has no {name}")
    return found


def fetch_json(source: str, name: str, *, required: bool = True) -> dict[str, Any]:
    path = fetch(source, name, required=required)
    if path is None:
        return {}
    try:
        with path.open("rb") as raw:
            values = json.load(decode_stream(raw))
    except ValueError as error:
        raise ConfigError(f"{shown(path)} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ConfigError(f"{shown(path)} should hold a JSON object")
    return values


def fetch_weights(source: str) -> Path:
    """The folder that holds the model's safetensors."""
    if Path(source).is_absolute():
        return Path(source)
    fetch(source, "config.json")
    sharded = _cached(source, INDEX)  # so that a full cache needs no network
    whole = None if isinstance(sharded, str) else fetch(source, "model.safetensors", required=False)
    names = [] if whole else fetch_json(source, INDEX)["weight_map"].values()
    paths = [whole, *(fetch(source, name) for name in sorted(set(names)))]
    return next(path.parent for path in paths if path)


def weights_digest(source: str) -> str:
    """Of the safetensors of a model or of a PEFT adapter, wherever they lie."""
    if not fetch(source, "config.json", required=False):
        return file_digest(Path(str(fetch(source, "adapter_model.safetensors"))))
    return digest_of(each_in_parallel(file_digest, weight_files(fetch_weights(source))))


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, a whole file wins over an index that an earlier save left behind."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise ConfigError(f"{shown(folder)} has no model.safetensors. Pickled weights (.bin) are not read.")
    names = fetch_json(str(folder.absolute()), INDEX).get("weight_map", {}).values()
    return [folder / name for name in sorted(set(names))]


def _commit(source: str) -> str | None:
    """The cache decides where a branch stands, so that this needs no network. None before the first download."""
    from huggingface_hub import constants

    repository, revision = split_revision(source)
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", repository) or ".." in (revision or ""):
        raise ConfigError(f"{source!r} is neither a folder nor a Hugging Face id")
    if revision and _COMMIT.fullmatch(revision):
        return revision
    key = constants.HF_HUB_CACHE, source
    branch = Path(key[0], "--".join(["models", *repository.split("/")]), "refs", revision or "main")
    if key not in _commits and branch.is_file():
        _commits[key] = branch.read_text().strip()
    return _commits.get(key)


def _cached(source: str, name: str) -> Any:
    """A path, None when the cache knows nothing of the file, or a mark that the repository lacks it."""
    from huggingface_hub import try_to_load_from_cache

    commit = _commit(source)
    return try_to_load_from_cache(split_revision(source)[0], name, revision=commit) if commit else None


def _from_hub(source: str, name: str, required: bool) -> Path | None:
    from huggingface_hub import constants

    (repository, revision), commit, cached = split_revision(source), _commit(source), _cached(source, name)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    if not required and constants.HF_HUB_OFFLINE:
        return None
    if commit and not required:
        return _optional(repository, commit, name)
    return _download(repository, commit or revision, name, required)


def _optional(repository: str, commit: str, name: str) -> Path | None:
    """A cache that was copied from another machine does not say which files a repository lacks."""
    if (commit, name) in _absent:
        return None
    if all(_absent.values()):  # each try at a Hub that does not answer takes half a minute
        with suppress(_Unreachable):
            if not (found := _download(repository, commit, name, required=False)):
                _absent[commit, name] = True
            return found
    _absent[commit, name] = False
    print(
        f"warning: Hugging Face cannot be reached, and the cache has no {name} of {repository}. Going on "
        "without it. Set HF_HUB_OFFLINE=1 if the cache is complete.",
        file=sys.stderr,
    )
    return None


def _download(repository: str, revision: str | None, name: str, required: bool) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"{repository} is gated. Accept its licence on Hugging Face and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ConfigError(f"{repository} has no branch, tag or commit {revision}") from error
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404 and not required:  # a mirror may not say what is missing
            return None
        raise (ConfigError if status else _Unreachable)(_failure(repository, name, error)) from error
    except errors.EntryNotFoundError:
        return None
    except (OSError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise ConfigError(_failure(repository, name, error)) from error


def _failure(repository: str, name: str, error: Exception) -> str:
    cause = (str(error.__cause__ or "") or str(error)).strip().splitlines()[0]
    return f"{repository} is not a folder here, and its {name} could not be downloaded ({cause})"
