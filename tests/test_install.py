"""Each package alone in a clean environment outside the checkout, from wheels and from a git URL."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from harness.tiers import each_backend, nightly

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")]

ROOT = Path(__file__).parent.parent
PINS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]
STACKS = {"megatron": ["core", "kernels"], "titan": ["core", "kernels"], "maxtext": ["core"]}


def run(*command, code=0):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "COVERAGE_"))}
    done = subprocess.run([*map(str, command)], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr * bool(code)


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree's packages as a commit, with every wheel in dist/."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "packages", folder / "packages", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Packages"]):
        run(*git, *words)
    run("uv", "build", "--directory", folder, "--all-packages", "--wheel")
    return folder


@pytest.fixture
def origin():
    return "wheels"


@pytest.fixture
def newest():
    """Whether to take the newest Python on this machine, and the newest torch and Triton."""
    return False


@pytest.fixture
def install(origin, newest, repository, workdir, monkeypatch):
    """Installs packages, at the engines' tested versions, and returns the folder of their commands."""
    free = ("torch==", "triton==") if newest else ()
    pins = [each for each in PINS["constraint-dependencies"] if not each.startswith(free)]
    (workdir / "pins.txt").write_text("\n".join(pins))
    if "UV" in os.environ:  # the one that runs the tests; a version manager's may work only in the checkout
        monkeypatch.setenv("PATH", str(Path(os.environ["UV"]).parent), prepend=os.pathsep)
    run("uv", "venv", "--python", newest_python() if newest else sys.executable, workdir / "env")
    monkeypatch.setenv("VIRTUAL_ENV", str(workdir / "env"))
    monkeypatch.setenv("UV_CONSTRAINT", "pins.txt")
    monkeypatch.setenv("UV_EXCLUDE_NEWER", PINS["exclude-newer"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def source(name):
        if origin == "git":
            return f"git+{repository.as_uri()}#subdirectory=packages/primus-{name}"
        return next(repository.glob(f"dist/primus_{name}-*.whl"))

    def install(*names):
        run("uv", "pip", "install", *map(source, names))
        assert ours() == {f"primus-{name}" for name in names}
        return workdir / "env/bin"

    return install


def newest_python():
    """Outside the checkout, a version manager may hide even the running one from uv."""
    found = json.loads(run("uv", "python", "list", "cpython", "--only-installed", "--output-format", "json"))
    paths = {(each["version_parts"]["major"], each["version_parts"]["minor"]): each["path"] for each in found}
    paths[sys.version_info[:2]] = sys.executable
    return paths[max(paths)]


def installed():
    return {each["name"] for each in json.loads(run("uv", "pip", "list", "--format", "json"))}


def ours():
    return {name for name in installed() if name.startswith("primus")}


@pytest.mark.nightly
@pytest.mark.parametrize("origin", ["wheels", "git"])
def test_core_alone_checks_files_and_gives_the_command_for_a_backend(install):
    primus = install("core") / "primus"
    assert not {"torch", "jax"} & installed()
    assert "llama3.1_8B" in run(primus, "models")
    assert "only the neutral keys were checked" in run(primus, "config", "check")
    command = re.search("`(uv pip install .*)`", run(primus, "train", "backend=titan", code=2))[1]
    run("sh", "-c", command)
    assert ours() == {"primus-core", "primus-kernels", "primus-titan"}


def assert_trains_and_exports(primus):
    shape = "num_layers: 1, hidden_size: 32, ffn_hidden_size: 32, head_dim: 8, vocab_size: 300"
    small = (f"model={{preset: qwen3_0.6B, {shape}}}", "data.seq_length=16", "train.steps=2", "eval.steps=0")
    assert "Training completed" in run(primus, "train", *small, "output=run", "launch.device=cpu")
    run(primus, "export", "run", "--to", "model")
    assert Path("model/model.safetensors").exists()


@each_backend(titan=nightly, maxtext=nightly)
def test_a_backend_trains_a_preset_and_exports_it(install, backend):
    primus = install(*STACKS[backend], backend) / f"primus-{backend}"
    assert_trains_and_exports(primus)
    assert "pip install wandb" in run(primus, "train", "log.wandb=project", code=2)


@pytest.mark.nightly
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("newest", [True])
def test_the_newest_torch_trains_and_passes_the_kernels_tests(install):
    """TorchTitan admits only the tested one."""
    commands = install(*STACKS["megatron"], "megatron")
    assert_trains_and_exports(commands / "primus-megatron")
    run("uv", "pip", "install", "pytest", "pytest-timeout", "pytest-xdist", "transformers")
    run(commands / "pytest", "-q", "-n0", "-o", "cache_dir=cache", ROOT / "packages/primus-kernels/tests")


@pytest.mark.nightly
@pytest.mark.timeout(7200)
def test_the_command_for_transformer_engine_installs_one_that_loads(repository, workdir, monkeypatch):
    from primus_megatron.config.transformer_engine import INSTALL

    assert INSTALL in (ROOT / "docs/install.md").read_text()
    run("git", "clone", repository, "clone")
    monkeypatch.chdir("clone")
    for name in ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "UV_NO_SYNC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    monkeypatch.setenv("NVTE_PYTORCH_FORCE_BUILD", "TRUE")  # or it would first look for a wheel on GitHub
    run("sh", "-c", INSTALL)
    script = "from megatron.core.extensions import transformer_engine as te; print(te.TELinear.__base__)"
    assert "transformer_engine.pytorch" in run(".venv/bin/python", "-c", script)


@pytest.mark.nightly
@pytest.mark.parametrize("origin", ["git"])
@each_backend()
def test_a_backend_from_git_has_the_files_of_its_wheels(install, repository, workdir, backend):
    names = [*STACKS[backend], backend]
    assert "llama3.1_8B" in run(install(*names) / f"primus-{backend}", "models")
    (site,) = workdir.glob("env/lib/*/site-packages")
    for name in names:
        with zipfile.ZipFile(next(repository.glob(f"dist/primus_{name}-*.whl"))) as wheel:
            files = [
                each for each in wheel.namelist() if each.startswith(f"primus_{name}/") and each[-1] != "/"
            ]
            assert files
            assert [each for each in files if (site / each).read_bytes() != wheel.read(each)] == []


@pytest.mark.nightly
def test_the_kernels_alone_run(install, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    script = """
import torch, primus_kernels
x = torch.randn(4, 64)
torch.testing.assert_close(primus_kernels.swiglu(x, impl="triton"), torch.nn.functional.silu(x[:, :32]) * x[:, 32:])
print(*(choice.impl for choice in primus_kernels.choices()))
"""
    assert run(install("kernels") / "python", "-c", script).split() == ["triton"]


@pytest.mark.parametrize("origin", ["wheels", "git"])
def test_the_ci_toolkit_alone_summarises_a_report(install):
    primus_ci = install("ci") / "primus-ci"
    assert installed() == {"primus-ci"}
    Path("report.xml").write_text('<testsuite><testcase name="broken"><failure/></testcase></testsuite>')
    assert "broken" in run(primus_ci, "junit", "--check", "report.xml", code=1)
