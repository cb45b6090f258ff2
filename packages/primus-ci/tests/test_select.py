import json
import os
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

PAYMENTS = {"shop-base", "cash", "card", "tests"}
ALL = PAYMENTS | {"text", "sign", "lone", "sly"}
LONE, WORDS = "packages/lone/src/lone/__init__.py", "packages/text/src/words/__init__.py"

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.fixture
def selected(ci):
    def run(*args, stdin=""):
        done = ci("select-tests", "--json", *args, stdin=stdin)
        assert done.status == 0, done.err
        return set(done.json["selected"])

    return run


def configure(toml):
    with Path("pyproject.toml").open("a") as file:
        file.write(toml)


@pytest.mark.parametrize(
    ("path", "suites"),
    [
        (LONE, {"lone", "tests"}),
        ("packages/lone/src/lone/deleted.py", {"lone", "tests"}),
        ("packages/lone/tests/test_lone.py", {"lone"}),
        ("tests/test_all.py", {"tests"}),
        ("packages/base/src/base/rate.txt", PAYMENTS),
        ("packages/cash/src/cash/__init__.py", PAYMENTS),
        (WORDS, {"text", "sign", "sly", "tests"}),
        ("packages/type/src/fonts.py", {"sign", "tests"}),
        ("packages/ink/src/inks/black.py", {"sign", "tests"}),
        ("packages/sign/tests/conftest.py", {"sign", "tests"}),
        ("packages/lone/tests/data/fixture.bin", ALL),
        ("packages/lone/pyproject.toml", ALL),
        ("packages/lone/requirements-dev.txt", ALL),
        ("packages/lone/package-lock.json", ALL),
        ("packages/lone/src/lone/file_lock.py", {"lone", "tests"}),
        ("packages/lonely/a.py", ALL),
        ("packages/lone/../../examples/demo.py", ALL),
        ("uv.lock", ALL),
        ("conftest.py", ALL),
        ("examples/demo.py", ALL),
        ("../outside.py", ALL),
    ],
)
def test_what_a_path_selects(selected, path, suites):
    assert selected(stdin=path) == suites


@pytest.mark.nightly
def test_whatever_breaks_is_selected(ci, write, tmp_path):
    """Break each file in turn, let pytest say which tests fail, and check that all of them were selected."""
    site = tmp_path / "site"
    for name in ("cash", "card"):
        write({site / f"{name}-1.dist-info/entry_points.txt": f"[shop.payments]\n{name} = {name}:pay\n"})
        write({site / f"{name}-1.dist-info/METADATA": f"Name: {name}\nVersion: 1\n"})
    write({site / "say-it": f"#!{sys.executable}\nimport words\nwords.main()\n"})
    (site / "say-it").chmod(0o755)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [site, *Path.cwd().glob("packages/*/src")])),
        "PATH": f"{site}{os.pathsep}{os.environ['PATH']}",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    test_files = {str(path) for path in Path().rglob("test_*.py")}

    def failing():
        report = tmp_path / "report.xml"
        report.unlink(missing_ok=True)
        options = ["--disable-plugin-autoload", "--import-mode=importlib", "--continue-on-collection-errors"]
        options += ["-pno:cacheprovider", "-ojunit_family=legacy", f"--junitxml={report}"]
        subprocess.run([sys.executable, "-m", "pytest", *options], env=env, capture_output=True, check=False)
        if not report.exists():
            return test_files
        bad = [
            c for c in ET.parse(report).iter("testcase") if {"failure", "error"} & {child.tag for child in c}
        ]
        return {case.get("file") for case in bad}

    assert failing() == set()
    files = sorted(path for path in Path().rglob("*") if path.suffix in (".py", ".txt", ".yaml"))
    harmless, spared = [], 0
    for path in files:
        original = path.read_text()
        path.write_text("raise RuntimeError\n")
        failed = failing()
        matrix = ci("select-tests", "--json", stdin=str(path)).json["matrix"]["include"]
        path.write_text(original)
        places = [place for entry in matrix for place in entry["tests"]]
        assert {test for test in failed if not any(map(Path(test).is_relative_to, places))} == set(), path
        harmless += [] if failed else [str(path)]
        spared += len(matrix) < len(ALL)
    # Neither selecting everything nor breaking nothing would pass.
    assert sorted(harmless) == ["examples/demo.py", "packages/sign/src/sign/__init__.py"]
    assert (len(files), spared) == (26, 22)


def test_an_unreadable_module_could_depend_on_anything(selected, write):
    write({"packages/sly/src/sly/odd.py": "def ("})
    assert "sly" in selected(stdin=LONE)


def test_a_pytest_plugin_is_followed(selected, write):
    write({"helper.py": "import lone", "packages/sly/tests/conftest.py": "pytest_plugins = ['helper']"})
    assert "sly" in selected(stdin=LONE)


def test_a_file_name_alone_does_not_reach_into_another_package(selected, write):
    change = "packages/base/src/base/lazy.py"
    write({"packages/sly/tests/test_names.py": "NAMES = ['lazy.py', 'conftest.py']"})
    assert "sly" not in selected(stdin=change)
    write({"packages/sly/tests/test_names.py": "PATH = '../../base/src/base/lazy.py'"})
    assert "sly" in selected(stdin=change)


def test_a_link_into_another_package_is_followed(selected):
    Path("packages/sly/src/sly/linked.py").symlink_to(Path(LONE).resolve())
    assert "sly" in selected(stdin=LONE)


@pytest.mark.parametrize(
    "stdin",
    [
        f"{LONE}\n{WORDS}\n",
        f"./{LONE}\r\n\r\n{WORDS.replace('/', chr(92))}\r\n".encode("utf-16"),
        f"{LONE}\0{WORDS}\0",
        f"R087\t{LONE}\t{WORDS}\n",
        f"R087\0{LONE}\0{WORDS}\0",
        f"D\t{LONE}\nA\t{WORDS}\n",
        f"R  {LONE} -> {WORDS}\n",
    ],
)
def test_the_forms_of_stdin(ci, stdin):
    assert ci("select-tests", "--json", stdin=stdin).json["changed"] == [LONE, WORDS]


def test_a_range_has_both_names_of_a_rename(ci, git, write):
    odd = 'packages/text/src/words/né "x"\t.py'
    git.commit()
    git("switch", "-c", "work")
    git("mv", LONE, odd)
    git.commit()
    git("switch", "main")
    write({"uv.lock": ""})
    git.commit()
    git("switch", "work")
    data = ci("select-tests", "main...HEAD", "--json").json
    assert data["changed"] == [LONE, odd]
    assert set(data["selected"]) == {"lone", "text", "sign", "sly", "tests"}
    assert ci("select-tests", "--json", stdin=git("diff", "--name-status", "main...HEAD")).json == data
    assert "uv.lock" in ci("select-tests", "main..HEAD", "--json").json["changed"]
    write({"new.txt": "", WORDS: "x"})
    assert set(ci("select-tests", "main", "--json").json["changed"]) == {LONE, odd, WORDS, "new.txt"}
    assert ci("select-tests", "HEAD..HEAD", "--json").json["selected"] == []
    assert "'mian' is not a commit" in ci("select-tests", "mian").err


def test_no_history_selects_everything(ci, selected, git, write, event, monkeypatch):
    base = git.commit()
    write({LONE: "X = 2"})
    git.commit()
    assert selected() == ALL
    event("pull_request", {"pull_request": {"base": {"sha": base}}})
    assert selected() == {"lone", "tests"}
    event("merge_group", {"merge_group": {"base_sha": base}})
    assert selected() == {"lone", "tests"}
    event("push", {"before": "0" * 40})
    assert selected() == ALL
    git("clone", "--depth=1", Path.cwd().as_uri(), "../shallow")
    monkeypatch.chdir("../shallow")
    assert selected("HEAD~1..HEAD") == ALL
    assert "shallow" in ci("select-tests", "HEAD~1..HEAD").out


def test_pull_request_target_selects_the_changes_that_are_not_checked_out(selected, git, write, event):
    base = git.commit()
    git("switch", "-c", "work")
    write({LONE: "X = 2"})
    head = git.commit()
    git("switch", "main")
    for sha, expected in ((head, {"lone", "tests"}), ("1" * 40, ALL)):  # the second is in a fork
        event("pull_request_target", {"pull_request": {"base": {"sha": base}, "head": {"sha": sha}}})
        assert selected() == expected


def test_a_submodule_selects_everything(selected, git):
    base = git.commit()
    git("update-index", "--add", "--cacheinfo", f"160000,{base},packages/lone/vendor")
    git("commit", "-m", "submodule")
    assert selected("HEAD~1..HEAD") == ALL


def test_a_project_in_a_folder_of_the_repository(selected, git, write, monkeypatch):
    monkeypatch.chdir("..")
    git.commit()
    write({f"project/{LONE}": "X = 2"})
    monkeypatch.chdir("project/packages/sly")
    assert selected("HEAD") == {"lone", "tests"}
    write({"../../../other.txt": ""})
    assert selected("HEAD") == ALL


def test_rules(selected):
    configure(
        "[tool.primus-ci]\nrules = [\n"
        '{ paths = ["docs", "**/*.md"], suites = [], only = true },\n'
        '{ paths = ["examples/[a-d]*.py", "tools/**", "packages/lone"], suites = ["ca*"] },\n'
        '{ paths = ["packages/text", "uv.lock"], suites = [], only = true },\n]'
    )
    assert selected(stdin="docs/a/b.png\nREADME.md\npackages/base/README.md") == set()
    assert selected(stdin="examples/demo.py") == {"cash", "card"}
    assert selected(stdin="examples/other.py") == ALL
    assert selected(stdin="tools/stamp.py") == {"cash", "card", "sign"}
    assert selected(stdin=LONE) == {"cash", "card", "lone", "tests"}
    assert selected(stdin=WORDS) == {"text", "sly"}  # imports still count
    assert selected(stdin="uv.lock") == ALL


def test_alternatives_spare_each_other(selected, write):
    configure('[tool.primus-ci]\nalternatives = ["shop.payments"]')
    change = "packages/card/src/card/__init__.py"
    assert selected(stdin=change) == PAYMENTS - {"cash"}
    write({"packages/cash/tests/test_both.py": "BACKENDS = ['cash', 'card']"})
    assert selected(stdin=change) == PAYMENTS


def test_cadence_and_the_matrix(ci, selected, monkeypatch, event):
    configure(
        "[tool.primus-ci.suites]\n"
        'unit = { tests = ["packages/*/tests"] }\n'
        'e2e = { tests = ["packages/*/tests", "tests"], split = true, matrix = { marks = "e2e" } }\n'
        'queue = { tests = ["packages/lone"], cadence = "merge-queue" }\n'
        'soak = { tests = ["packages/sly"], cadence = "nightly" }\n'
    )
    assert selected(stdin=LONE) == {"unit", "e2e-lone", "e2e-tests"}
    assert selected("--cadence", "merge-queue", stdin=LONE) == {"unit", "e2e-lone", "e2e-tests", "queue"}
    assert "queue" not in selected("--cadence", "merge-queue", stdin=WORDS)
    monkeypatch.setenv("GITHUB_OUTPUT", "../output")
    shown = ci("select-tests", "--github-output", stdin="packages/lone/tests/test_lone.py").out
    assert all(
        why in shown for why in ["always runs", "its cadence is nightly", "test_lone.py is part of it"]
    )
    pairs = (line.split("=", 1) for line in Path("../output").read_text().splitlines())
    outputs = {name: json.loads(value) for name, value in pairs}
    entry = {
        "suite": "e2e-lone",
        "group": "e2e",
        "package": "lone",
        "tests": ["packages/lone/tests"],
        "marks": "e2e",
    }
    assert outputs["any"] is True
    assert outputs["groups"]["e2e"] == {"include": [entry]}
    assert list(outputs["groups"]) == ["unit", "e2e"]
    assert outputs["matrix"]["include"][1:] == [entry]
    event("schedule", {})
    assert len(selected()) == len(ALL) + 3


def test_projects_without_a_workspace(ci, selected, write, monkeypatch, tmp_path):
    (tmp_path / "plain").mkdir()
    monkeypatch.chdir(tmp_path / "plain")
    write({"main.go": ""})
    assert selected(stdin="main.go") == {"all"}
    write(
        {
            "app/__init__.py": "",
            "tests/unit/test_a.py": "",
            "tests/e2e/test_b.py": "",
            "tests/api/test_c.py": "",
        }
    )
    assert selected(stdin="tests/e2e/test_b.py") == {"unit", "e2e"}
    assert selected(stdin="app/__init__.py") == {"unit", "e2e", "api"}
    write({"tests/api/test_c.py": "from tests.e2e.test_b import helper"})
    assert selected(stdin="tests/e2e/test_b.py") == {"unit", "e2e", "api"}
    write({"pyproject.toml": '[tool.primus-ci.suites.unit]\ntests = ["tests/unit"]'})
    assert "2 test files in no suite" in ci("select-tests", stdin="x").out
