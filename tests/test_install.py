"""The wheels, installed outside the checkout."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")]

ROOT = Path(__file__).parent.parent


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(workdir, *packages):
    for name in packages:
        run("uv", "build", "--wheel", ROOT / "packages" / name, "--out-dir", workdir / "wheels")
    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]
    (workdir / "pins.txt").write_text("\n".join(pins["constraint-dependencies"]))
    run("uv", "venv", "--python", "3.12", workdir / "env")
    options = (
        "--python",
        workdir / "env",
        "--constraint",
        "pins.txt",
        "--exclude-newer",
        pins["exclude-newer"],
    )
    run("uv", "pip", "install", *options, *workdir.glob("wheels/*.whl"))
    return workdir / "env/bin"


def test_core_alone_checks_files_and_names_the_missing_backend(workdir):
    primus = install(workdir, "primus-core") / "primus"
    assert "llama3.1_8B" in run(primus, "models")
    assert "only the neutral keys were checked" in run(primus, "config", "check")
    refused = subprocess.run([primus, "train"], capture_output=True, text=True, check=False)
    assert refused.returncode == 2
    assert "--package primus-megatron" in refused.stderr


def test_the_megatron_wheels_train_and_export(workdir):
    primus = install(workdir, "primus-core", "primus-kernels", "primus-megatron") / "primus-megatron"
    assert "Training completed" in run(primus, "train", "train.steps=3", "output=run", "launch.device=cpu")
    run(primus, "export", "run", "--to", "model")
    assert (workdir / "model/model.safetensors").exists()
