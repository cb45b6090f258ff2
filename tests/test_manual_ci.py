"""The manual's `primus-ci` commands, on a small repository and the reports of its own tests."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness.manual import PAGES, blocks, commands
from harness.manual_reader import is_for_ci
from harness.stores import serving
from werkzeug.wrappers import Request, Response

pytestmark = pytest.mark.slow

TYPED = [
    command.text.partition("  #")[0].strip()
    for page in PAGES
    for command in commands(page)
    if is_for_ci(command)
]
# The Action's input, as one line or as a block.
_INPUTS = r"commands: (?:\|\n((?: +.*\n)+)|(.*) })"
IN_ACTIONS = [
    f"primus-ci {shlex.join(line.split())}"
    for page in PAGES
    for block in blocks(page, "yaml")
    for found in re.findall(_INPUTS, block)
    for line in "".join(found).splitlines()
]
JOB = {"id": 1, "name": "build", "run_attempt": 1, "status": "completed", "conclusion": "success"}
JOB |= {"started_at": "2026-03-01T14:00:00Z", "completed_at": "2026-03-01T14:01:30Z"}
# The branch changes `cart`, and adds one line that its test covers.
PRINTS = {
    "select-tests": r"e2e-cart +\| ✅ yes.*e2e-stock +\| no ",
    "junit": r"Tests: 4 passed",
    "coverage": r"Coverage: 100\.0% of 3 lines",
    "runtime": r"build +\| ✅ success .* 1m 30s",
    "log-dir": r"^pr-12-\d{8}-\d{6}-[0-9a-f]{7}$",
}


def shell(line, folder, **variables):
    foreign = ("GITHUB_", "GH_", "RUNNER_", "GIT_", "COVERAGE_", "PYTEST_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    env |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}",
        "GIT_CONFIG_GLOBAL": os.devnull,
    }
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", line],
        cwd=folder,
        env=env | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Two packages, on a branch that has changed `cart` since `main`."""
    folder = tmp_path_factory.mktemp("shop")
    files = {"pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*"]\n'}
    files[".gitignore"] = "*.json\n*.xml\n.coverage\n__pycache__\n"
    for name in ("cart", "stock"):
        files[f"packages/{name}/pyproject.toml"] = f'[project]\nname = "{name}"\nversion = "1"\n'
        files[f"packages/{name}/src/{name}/__init__.py"] = "ITEMS = 1\n"
        for kind in ("unit", "e2e"):
            test = f"import {name}\n\ndef test_{kind}():\n    assert {name}.ITEMS\n"
            files[f"packages/{name}/tests/{kind}/test_{name}_{kind}.py"] = test
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    script = """
        commit() { git add -A; git -c user.name=Test -c user.email=test@example.com commit -m "$1"; }
        measure() { coverage run --source=cart,stock -m pytest -p no:cacheprovider --junitxml=report.xml; }
        git init -b main; commit Start; measure; coverage json -o main.json
        git switch -c more; echo 'MORE = 2' >> packages/cart/src/cart/__init__.py; commit More; measure
        coverage xml; for name in unit e2e e2e-cart; do coverage json -o $name.json; done
        mkdir reports; cp report.xml reports
    """
    shell(
        script, folder, PYTHONPATH="packages/cart/src:packages/stock/src", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    return folder


@Request.application
def _github(request):
    found = request.path == "/repos/shop/shop/actions/runs/7/jobs"
    return Response(json.dumps({"total_count": 1, "jobs": [JOB]})) if found else Response("{}", 404)


@pytest.fixture
def in_a_workflow(repository, tmp_path):
    """Runs a line as a step of the branch's pull request would."""
    base, head = shell("git rev-parse main HEAD", repository).split()
    event = {"number": 12, "pull_request": {"number": 12, "base": {"sha": base}, "head": {"sha": head}}}
    (tmp_path / "event.json").write_text(json.dumps(event))
    variables = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_EVENT_PATH": str(tmp_path / "event.json")}
    variables |= {"GITHUB_REPOSITORY": "shop/shop", "GITHUB_RUN_ID": "7", "GITHUB_SHA": head}
    clone = shutil.copytree(repository, tmp_path / "clone")
    with serving(_github) as server:
        yield lambda line: shell(line, clone, **variables, GITHUB_API_URL=server.address)


def test_the_manual_has_commands_of_both_kinds():
    assert TYPED
    assert (
        len(IN_ACTIONS)
        >= sum(block.count("commands:") for page in PAGES for block in blocks(page, "yaml"))
        > 0
    )


@pytest.mark.parametrize("line", sorted({*TYPED, *IN_ACTIONS}))
def test_a_command_reports_on_the_repository(in_a_workflow, line):
    printed = in_a_workflow(line)
    assert ("Changed lines: 100.0% of 1" in printed) == ("--changed" in line)
    assert re.search(PRINTS[re.search(r"primus-ci (\S+)", line)[1]], printed, re.MULTILINE | re.DOTALL), (
        printed
    )


def test_the_pages_settings_together_give_its_suites(in_a_workflow, tmp_path):
    settings = [block for page in PAGES for block in blocks(page, "toml") if "[tool.primus-ci" in block]
    with (tmp_path / "clone/packages/stock/pyproject.toml").open("a") as file:
        file.write('entry-points."myapp.backends".stock = "stock"\n')  # which they name
    with (tmp_path / "clone/pyproject.toml").open("a") as file:
        file.write("\n".join(settings))
    found = json.loads(in_a_workflow("primus-ci select-tests main...HEAD --cadence merge-queue --json"))
    assert found["selected"] == ["unit", "e2e-cart"]
