"""The two ways in which another repository gets the tool: the Action and the wheel."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

PACKAGE = Path(__file__).parents[1]
ACTION = yaml.safe_load((PACKAGE / "action.yml").read_text())
FILES = {
    "my report.xml": '<testcase name="t"><failure message="no"/></testcase>',
    "lcov.info": "SF:p/a.c\nDA:1,1\nDA:2,0\nend_of_record\n",
    "jobs.json": '{"jobs": [{"name": "build"}]}',
    "tests/test_a.py": "",
}


def run_action(commands, python=sys.executable):
    """The action's own script and environment, with the expressions filled in as a runner would."""
    step = ACTION["runs"]["steps"][-1]
    context = {
        "inputs.commands": commands,
        "inputs.token": "",
        "steps.python.outputs.python-path": str(python),
    }
    env = {name: context[value.strip("${} ")] for name, value in step["env"].items()}
    env |= {
        "GITHUB_ACTION_PATH": str(PACKAGE),
        "GITHUB_STEP_SUMMARY": "../summary",
        "GITHUB_OUTPUT": "../output",
    }
    command = ["bash", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)


def test_the_action_runs_every_line_and_fails_if_one_does(write, git):
    write(FILES)
    git.commit()
    done = run_action(
        "junit --check 'my report.xml'\n\n# note\ncoverage *.info\nruntime jobs.json\nselect-tests\nlog-dir"
    )
    assert done.returncode == 1
    assert "::error title=t::no" in done.stderr
    assert re.findall(r"(?m)^## \W*(\w+)", Path("../summary").read_text()) == [
        "Tests",
        "Coverage",
        "Runtime",
        "Selected",
    ]
    outputs = dict(line.split("=", 1) for line in Path("../output").read_text().splitlines())
    assert {name: f"${{{{ steps.run.outputs.{name} }}}}" for name in outputs} == {
        name: output["value"] for name, output in ACTION["outputs"].items()
    }


def test_the_action_runs_a_python_whose_library_is_not_where_it_was_built(tmp_path, write):
    """As in the tool cache of a self-hosted runner or a container job."""
    library = f'#include <unistd.h>\nint run(char **words) {{ return execv(words[0] = "{sys.executable}", words); }}'
    program = "int run(char **); int main(int count, char **words) { return run(words); }"
    (python := tmp_path / "tool/bin/python").parent.mkdir(parents=True)
    (lib := tmp_path / "tool/lib").mkdir()
    for source, flags in (
        (library, ["-shared", "-fPIC", "-o", lib / "libmoved.so"]),
        (program, [f"-L{lib}", "-lmoved", "-o", python]),
    ):
        subprocess.run(["cc", "-xc", "-", *flags], input=source, text=True, check=True)
    assert subprocess.run([python, "-V"], capture_output=True).returncode == 127
    write(FILES)
    assert run_action("coverage lcov.info", python).returncode == 0


def test_no_shell_sees_the_actions_input():
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])
    done = run_action('junit "$(touch made)" `touch made` ; touch made')
    assert done.returncode == 2
    assert "$(touch made): no such file" in done.stderr
    assert not Path("made").exists()
    assert "No closing quotation" in run_action("junit 'a").stderr


@pytest.mark.slow
def test_the_wheel_works_alone_in_an_unrelated_project(tmp_path, write, git):
    def run(*command):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    env = tmp_path / "env"
    run("uv", "build", PACKAGE, "--out-dir", tmp_path / "dist", "--python", sys.executable)
    run("uv", "venv", env, "--python", sys.executable)
    run("uv", "pip", "install", "--no-index", "--python", env, *(tmp_path / "dist").glob("*.whl"))
    installed = json.loads(run("uv", "pip", "list", "--python", env, "--format", "json"))
    assert [package["name"] for package in installed] == ["primus-ci"]
    write(FILES)
    git.commit()
    write({"loose.py": ""})
    for args, key, value in [
        (["junit", "my report.xml"], "failed", 1),
        (["coverage", "lcov.info"], "percent", 50),
        (["runtime", "jobs.json"], "attempt", 1),
        (["select-tests", "HEAD"], "selected", ["tests"]),
        (["log-dir"], "kind", "main"),
    ]:
        assert json.loads(run(env / "bin/primus-ci", *args, "--json"))[key] == value
