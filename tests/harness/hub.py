"""A Hugging Face Hub on loopback, for the real client."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from primus_core.model import hub as files


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches = {}, {}

    def push(self, folder, branch="main"):
        """Commits a folder's files to the one repository, `org/model`."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.branches[branch] = commit
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()

    @staticmethod
    def new_process():
        files._commits.clear()
        files._absent.clear()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, _, name = self.path.removeprefix("/org/model/resolve/").partition("/")
        commit = self.server.branches.get(revision, revision)
        content = self.server.commits.get(commit, {}).get(name)
        self.send_response(404 if content is None else 200)
        if commit not in self.server.commits:
            self.send_header("X-Error-Code", "RevisionNotFound")
        else:
            self.send_header("X-Repo-Commit", commit)
            found = ("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
            self.send_header(*(("X-Error-Code", "EntryNotFound") if content is None else found))
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(workdir, monkeypatch):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address, cache = f"http://127.0.0.1:{server.server_port}", str(workdir / "hub")
    for name, value in {"HF_ENDPOINT": address, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}.items():
        monkeypatch.setenv(name, value)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": cache}
    for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))  # between its retries
    yield server
    server.stop()
    server.new_process()
