"""The command that adds one of our packages to the environment that primus-core is in."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit


def install_command(backend: str) -> str:
    """Always by path or URL: the names on the public index are not ours."""
    names = [*(["primus-kernels"] if backend != "maxtext" else []), f"primus-{backend}"]
    origin = json.loads(metadata.distribution("primus-core").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    beside = Path(unquote(url.path)).parent
    if "dir_info" in origin and Path(sys.prefix).parent == beside.parent:  # the checkout's own environment
        return f"uv run --package primus-{backend} primus-{backend} ..."
    if "vcs_info" in origin:
        # A password in the URL would reach the logs.
        base = f"git+{origin['url'].replace(f':{url.password}@', '@')}@{origin['vcs_info']['commit_id']}"
        sources = [shlex.quote(f"{base}#subdirectory=packages/{name}") for name in names]
    elif "dir_info" in origin:
        sources = [shlex.quote(str(beside / name)) for name in names]
    elif url.scheme == "file":
        sources = [f"{shlex.quote(str(beside / name.replace('-', '_')))}-*.whl" for name in names]
    else:
        sources = [f"CLONE/packages/{name}" for name in names]
    return f"uv pip install {' '.join(sources)}"
