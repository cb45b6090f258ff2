"""Files from a Hugging Face folder or id."""

import json
import re
from pathlib import Path
from typing import Any

from primus_core.errors import ConfigError
from primus_core.files import decode_stream, shown

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)


def fetch(source: str, name: str, *, required: bool = True) -> Path | None:
    """The path of one file, downloaded unless it is local or cached."""
    if Path(source).is_absolute():
        if not Path(source).is_dir():
            raise ConfigError(f"there is no folder {shown(source)}")
        found = Path(source, name) if Path(source, name).exists() else None
    else:
        found = _download(source, name, required)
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
    whole = fetch(source, "model.safetensors", required=False)
    names = [] if whole else fetch_json(source, "model.safetensors.index.json")["weight_map"].values()
    paths = [whole, *(fetch(source, name) for name in sorted(set(names)))]
    return next(path.parent for path in paths if path)


def _download(repository: str, name: str, required: bool) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", repository):
        raise ConfigError(f"{repository!r} is neither a folder nor a Hugging Face id")
    # The cache first: a resumed run must see the files that it began with, also with no network.
    cached = try_to_load_from_cache(repository, name)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(repository, name))
    except errors.GatedRepoError as error:
        raise ConfigError(
            f"{repository} is gated. Accept its licence on Hugging Face and set HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        # A mirror's 404 may not say what is missing. In offline mode, the cache is all there is.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if not required and (status == 404 or constants.HF_HUB_OFFLINE):
            return None
        raise _unreachable(repository, name, error) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _unreachable(repository, name, error) from error
    except errors.EntryNotFoundError:
        return None
    except (OSError, errors.HfHubHTTPError) as error:
        raise _unreachable(repository, name, error) from error


def _unreachable(repository: str, name: str, error: Exception) -> ConfigError:
    cause = str(error.__cause__ or error).strip().splitlines()[0]
    return ConfigError(f"{repository} is not a folder here, and its {name} could not be downloaded ({cause})")
