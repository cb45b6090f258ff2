"""Object stores on loopback, for the real clients: moto's S3, and as much of GCS and the Hub as reading needs."""

import hashlib
import itertools
import json
import logging
import os
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

from primus_core.config.secrets import STORAGE_VARIABLES
from primus_core.data import remote

SECRET = "a-made-up-secret-key"


class Flaky:
    """A WSGI application that records its requests, and fails in the ways that `faults` yields."""

    def __init__(self, application):
        self._application, self.requests, self.faults, self.failed = application, [], iter(()), 0

    def __call__(self, environ, start):
        self.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE")))
        fault = next(self.faults, None)
        self.failed += bool(fault)
        if isinstance(fault, int):
            message = f"<Error><Code>{fault}</Code><Message>signed with {SECRET}</Message></Error>"
            yield from Response(message, fault)(environ, start)
            return
        body = b"".join(self._application(environ, start))
        if fault != "drop":
            yield body[: len(body) // 2] if fault == "cut" else body
        if fault:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError

    def downloads(self, suffix):
        return [each for each in self.requests if each[0] == "GET" and each[1].endswith(suffix)]


@contextmanager
def serving(application):
    """With none of this user's own accounts, and no way to a cloud's metadata service."""
    before = dict(os.environ)
    for name in [name for name in os.environ if name.startswith(STORAGE_VARIABLES)]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", FSSPEC_GS_TOKEN="anon")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    flaky = Flaky(application)
    server = make_server("127.0.0.1", 0, flaky, threaded=True)
    flaky.address = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield flaky
    finally:
        server.shutdown()
        server.server_close()
        for name in [name for name in os.environ if name.startswith((*STORAGE_VARIABLES, "NO_GCE_"))]:
            del os.environ[name]
        os.environ.update(
            {name: value for name, value in before.items() if name.startswith(STORAGE_VARIABLES)}
        )


def _forget(scheme):
    fsspec.get_filesystem_class(scheme).clear_instance_cache()
    remote._opened.cache_clear()


@pytest.fixture
def s3(workdir, monkeypatch):
    """With the empty bucket `corpus`. `put(FOLDER)` uploads a folder there, under its own name."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import s3_backends

    monkeypatch.setenv("PRIMUS_CACHE", str(workdir / "home"))
    with serving(create_backend_app("s3")) as server:
        os.environ.update(AWS_ACCESS_KEY_ID="a-made-up-id", AWS_SECRET_ACCESS_KEY=SECRET)
        os.environ.update(
            AWS_ENDPOINT_URL=server.address, AWS_DEFAULT_REGION="us-east-1", AWS_MAX_ATTEMPTS="1"
        )
        _forget("s3")
        server.store = fsspec.filesystem("s3")
        server.store.mkdir("corpus")
        server.put = lambda folder: server.store.put(f"{folder}/", f"corpus/{folder}/", recursive=True)
        yield server
        s3_backends.reset()
        _forget("s3")


@Request.application
def _folders(request):
    """The working folder, as the bucket `corpus` and as the dataset `org/corpus`."""
    route, _, name = request.path.partition("/o/" if "/b/corpus" in request.path else "/main")
    path = Path(name.strip("/"))
    if route.endswith("/resolve") or request.args.get("alt") == "media":
        return send_file(path.absolute(), request.environ)
    if route == "/storage/v1/b/corpus/o":
        found = _gcs_listing(request.args.get("prefix", ""), request.args.get("delimiter"))
    elif route == "/storage/v1/b/corpus":
        found = _gcs_object(path) if path.is_file() else None
    elif route.endswith("/tree"):
        below = path.rglob("*") if request.args.get("recursive", "").lower() == "true" else path.glob("*")
        found = [_hub_file(each) for each in sorted(below)] if path.is_dir() else None
    else:
        found = {"id": "org/corpus"} if route.startswith("/api/datasets/org/corpus") else None
    if found is None:
        return Response("{}", 404, {"X-Error-Code": "EntryNotFound" if name else "RepoNotFound"})
    return Response(json.dumps(found), mimetype="application/json")


def _gcs_object(path):
    status = path.stat()
    return {
        "bucket": "corpus",
        "name": str(path),
        "size": str(status.st_size),
        "generation": str(status.st_mtime_ns),
    }


def _gcs_listing(prefix, delimiter):
    files = sorted(each for each in Path().rglob("*") if each.is_file() and str(each).startswith(prefix))
    deeper = {each for each in files if delimiter and "/" in str(each).removeprefix(prefix)}
    folders = {prefix + str(each).removeprefix(prefix).partition("/")[0] + "/" for each in deeper}
    return {"items": [_gcs_object(each) for each in files if each not in deeper], "prefixes": sorted(folders)}


def _hub_file(path):
    if path.is_dir():
        return {"type": "directory", "path": str(path), "oid": "0"}
    size, digest = path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()
    large = {"lfs": {"oid": digest, "size": size, "pointerSize": 1}} if path.suffix != ".idx" else {}
    return {"type": "file", "path": str(path), "size": size, "oid": digest[:40], **large}


@pytest.fixture
def folders(workdir, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("PRIMUS_CACHE", str(workdir / "home"))
    with serving(_folders) as server:
        os.environ.update(STORAGE_EMULATOR_HOST=server.address, GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Another test may have imported gcsfs with its gRPC client, which asks Google about each bucket.
        fsspec.register_implementation("gs", pytest.importorskip("gcsfs.core").GCSFileSystem, clobber=True)
        fsspec.config.set_conf_env(fsspec.config.conf)
        _forget("gs"), _forget("hf")
        yield server


def every(count, *faults):
    """Each of `faults` in turn, for one request in `count`."""
    return itertools.cycle([each for fault in faults for each in (*[None] * (count - 1), fault)])
