"""Files in S3, Google Cloud Storage and on the Hugging Face Hub, through fsspec."""

import errno
import functools
import glob
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus_core.config.secrets import STORAGE_VARIABLES, is_credential, redact
from primus_core.errors import ConfigError, PrimusError

PATIENCE = 300.0
"""Seconds for which a failed transfer is tried again."""
_LISTING_PATIENCE = 10.0  # the first request, which also meets a mistyped endpoint
_CHUNK = 2**23
_EXTRAS = {"s3": "s3fs", "gs": "gcsfs"}
_SIGN_IN = {
    "s3": "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a public bucket, set FSSPEC_S3_ANON=1.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS. For a public bucket, set FSSPEC_GS_TOKEN=anon.",
    "hf": "For a private or gated repository, set HF_TOKEN.",
}
# The field of each store's listing that changes when a file is replaced.
_VERSIONS = ("ETag", "generation", "blob_id", "xet_hash")
_SIGNED_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s\"']*=[^\s\"']*")


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    version: str
    sha256: str | None = None
    """Where the store knows it."""

    def read(self, start: int, size: int) -> bytes:
        """Raises rather than read from another version of the file."""

        def attempt() -> bytes:
            # What `seek` and `read` call, and unlike those safe to share among threads.
            found: bytes = _opened(self)._fetch_range(start, start + size)
            if len(found) != size:
                raise ConnectionError(f"got {len(found):,} of {size:,} bytes")
            return found

        return _retried(attempt, "read", self.url, PATIENCE) if size else b""

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, _CHUNK):
            yield self.read(start, min(_CHUNK, self.size - start))


def export_storage_variables(env: Mapping[str, str]) -> None:
    """An experiment's `env` is for its workers, but the launcher reads the same stores."""
    import fsspec.config

    os.environ.update({name: value for name, value in env.items() if name.startswith(STORAGE_VARIABLES)})
    fsspec.config.set_conf_env(fsspec.config.conf)  # it read its own variables when it was imported


def list_files(url: str) -> list[RemoteFile]:
    """The file at a URL, those below it, or those that it matches as a glob."""
    scheme, _, path = url.partition("://")

    def attempt() -> list[RemoteFile]:
        store = _store(url)
        store.invalidate_cache()
        found = (store.glob if glob.has_magic(path) else store.find)(path, detail=True)
        store.invalidate_cache()
        # S3 consoles make an empty object for each folder.
        files = [each for name, each in found.items() if each["type"] == "file" and not name.endswith("/")]
        return [_described(f"{scheme}://{each['name']}", each) for each in files]

    return _retried(attempt, "list", url, _LISTING_PATIENCE)


def find_file(url: str) -> RemoteFile | None:
    def attempt() -> RemoteFile | None:
        try:
            found = _store(url).info(url)
        except FileNotFoundError:
            return None
        return _described(url, found) if found["type"] == "file" else None

    return _retried(attempt, "read", url, PATIENCE)


def upload(path: Path, url: str) -> None:
    _retried(lambda: _store(url).put_file(str(path), url), "write", url, PATIENCE)


def _store(url: str) -> Any:
    import fsspec

    scheme = url.partition("://")[0]
    try:
        return fsspec.filesystem(scheme)
    except ImportError:
        raise ConfigError(
            f"{url}: this needs the {_EXTRAS[scheme]} package: `uv run --with {_EXTRAS[scheme]} ...` "
            f"or `pip install {_EXTRAS[scheme]}`"
        ) from None


def _described(url: str, details: Mapping[str, Any]) -> RemoteFile:
    large = details.get("lfs")
    return RemoteFile(url, details["size"], _version(details), large.sha256 if large else None)


def _version(details: Mapping[str, Any]) -> str:
    return next(str(details[name]).strip('"') for name in _VERSIONS if details.get(name))


@functools.lru_cache(maxsize=2**15)  # these hold no connection
def _opened(file: RemoteFile) -> Any:
    pinned = {"generation": file.version} if file.url.startswith("gs://") else {}  # s3fs pins by itself
    opened = _store(file.url).open(file.url, cache_type="none", **pinned)
    if _version(opened.details) != file.version:
        raise _replaced(file.url)
    return opened


def _replaced(url: str) -> ConfigError:
    return ConfigError(f"{url} was replaced after the command started. Put it back, or start again.")


def _retried[Result](attempt: Callable[[], Result], verb: str, url: str, patience: float) -> Result:
    """The stores' clients retry for a few seconds. This outlasts an outage, and explains what does not end."""
    import tenacity

    def warn(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        cause = _cause(state.outcome.exception())
        print(f"warning: cannot {verb} {url}: {cause}. Trying again.", file=sys.stderr, flush=True)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and _may_pass(error)),
        wait=tenacity.wait_random_exponential(multiplier=0.5, max=30),
        stop=tenacity.stop_after_delay(patience),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except PrimusError:
        raise
    except Exception as error:  # noqa: BLE001 - the clients' errors have no common base
        # Not chained, because a traceback would show the client's message with its credentials.
        problem, scheme = f"cannot {verb} {url}: {_cause(error)}.", url.partition("://")[0]
        if _may_pass(error):
            raise PrimusError(f"{problem} Gave up after {patience:.0f} s.") from None
        if type(error).__name__ == "FileExpired":
            raise _replaced(url) from None
        # The Hub answers for a private repository as for one that does not exist.
        sign_in = _is_denied(error) or scheme == "hf"
        raise ConfigError(f"{problem} {_SIGN_IN[scheme]}" if sign_in else problem) from None


def _status(error: BaseException) -> int:
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else 0


def _is_denied(error: BaseException) -> bool:
    unsigned = re.search("Credentials|ProfileNotFound|Token|RefreshError", type(error).__name__)
    forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    return bool(unsigned) or forbidden or _status(error) in (401, 403)


def _may_pass(error: BaseException) -> bool:
    wrong = isinstance(error, PrimusError | FileNotFoundError | ValueError | NotImplementedError)
    rejected = getattr(error, "errno", None) == errno.EINVAL or _status(error) in (400, 404, 412, 416)
    final = type(error).__name__ in ("FileExpired", "OfflineModeIsEnabled", "ParamValidationError")
    return not (wrong or rejected or final or _is_denied(error))


def _cause(error: BaseException | None) -> str:
    private = {name: value for name, value in os.environ.items() if is_credential(name, value)}
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return _SIGNED_URL.sub("", redact(text, private))
