"""Installing one backend brings in no other's engine."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENGINES = {"megatron": "megatron-core", "titan": "torchtitan", "maxtext": "maxtext"}
FRAMEWORKS = {"megatron": "torch", "titan": "torch", "maxtext": "jax"}

pytestmark = [pytest.mark.nightly, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")]


def uv(*words):
    done = subprocess.run(["uv", *map(str, words)], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("backend", ENGINES)
def test_a_clean_install_has_one_engine(backend, tmp_path):
    """The installer works out what the wheels ask for in an empty environment. It fetches no engine."""
    ours = ["core", backend, *(["kernels"] if FRAMEWORKS[backend] == "torch" else [])]
    for name in ours:
        uv("build", "--wheel", "--package", f"primus-{name}", "--out-dir", tmp_path)
    uv("venv", "--python", sys.executable, tmp_path / "env")
    wheels = sorted(tmp_path.glob("*.whl"))
    plan = uv("pip", "install", "--dry-run", "--no-config", "--python", tmp_path / "env", *wheels)
    installed = set(re.findall(r"^ \+ ([\w.-]+)", plan, re.MULTILINE))
    assert installed & set(ENGINES.values()) == {ENGINES[backend]}
    assert installed & set(FRAMEWORKS.values()) == {FRAMEWORKS[backend]}
    assert {name for name in installed if name.startswith("primus")} == {f"primus-{name}" for name in ours}


@pytest.mark.parametrize("package", ["workspace", *ENGINES])
def test_uv_run_in_the_checkout_has_one_engine(package):
    listed = uv("export", "--no-hashes", "--no-annotate", "--package", f"primus-{package}")
    installed = set(re.findall(r"^([\w.-]+)==", listed, re.MULTILINE))
    assert installed & set(ENGINES.values()) == {ENGINES.get(package, "megatron-core")}
