"""What every command shares: safe Markdown, the step summary and the handling of mistakes."""

import html
import re
import subprocess
import sys
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import pytest
from markdown_it import MarkdownIt

import primus_ci

MIB = 1024 * 1024


def render(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


def report(name, details, times=1):
    failure = f"<failure message={quoteattr(name)}>{escape(details)}</failure>"
    case = f'<testcase name={quoteattr(name)} time="1">{failure}</testcase>'
    return f"<testsuite>{case * times}</testsuite>"


@pytest.mark.parametrize(
    "name",
    [
        "a|b",
        r"a\|b",
        "`x` ``` y",
        "<img src=x>",
        "</details></summary>",
        "**b** __init__ ~~s~~",
        "[a](b)",
        "&lt;",
    ],
)
def test_a_name_is_shown_as_text(ci, name):
    details = f"```\n{name}\n````\n</details>"
    page = render(ci("junit", "-", stdin=report(name, details)).out)

    def texts(tag):
        inner = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", page, re.DOTALL)
        return [html.unescape(text) for text in inner if "<" not in text]

    assert name in texts("td")
    assert texts("summary") == [f"{name}: {name}"]
    assert texts("code") == [details + "\n"]
    assert page.count("</details>") == 1


def test_test_output_cannot_command_the_runner(ci):
    done = ci(
        "junit",
        "-",
        "--annotations",
        stdin=report("##[error]x\n::error::y", "a\n  ::stop-commands::z\n##[x]"),
    )
    assert not re.search(r"(?m)^\s*::|##\[", done.out)
    assert len(done.err.splitlines()) == 1


def test_a_huge_summary_is_cut_with_a_note(ci, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("summary.md").write_text("earlier\n\n")
    assert len(ci("junit", "-", "--summary", stdin=report("t", "漢" * 6000, times=100)).out.encode()) > MIB
    assert ci("junit", "-", "--summary", "--json", stdin=report("later", "x")).status == 0
    assert 0.9 * MIB < Path("summary.md").stat().st_size <= MIB
    page = render(Path("summary.md").read_text())
    assert page.startswith("<p>earlier</p>")
    assert page.count("<details>") == page.count("</details>")
    assert re.search(r"</details>\s*<blockquote>\s*<p>⚠️ Cut to fit.*<summary>later", page, re.DOTALL)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "COMMAND"),
        (["junit", "-", "--summary"], "GITHUB_STEP_SUMMARY"),
        (["junit", "."], "folder"),
        (["junit", "*.xml"], "no file matches"),
        (["junit", "-", "--slowest", "-1"], "whole number"),
        (["coverage", "-", "--fail-under", "nan"], "percentage"),
        (["coverage", "-", "--fail-under-changed", "50"], "needs --changed"),
        (["select-tests", "main"], "not a git checkout"),
        (["select-tests", "--github-output"], "GITHUB_OUTPUT"),
        (["runtime"], "--repo and --run"),
        (["log-dir"], "no commit"),
    ],
)
def test_a_mistake_exits_2(ci, args, cause):
    done = ci(*args)
    assert done.status == 2
    assert cause in done.err


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("[tool.primus-ci]\nsuite = {}", "unknown key 'suite'; did you mean 'suites'?"),
        ("[tool.primus_ci]", "spelt [tool.primus-ci]"),
        ("[tool.primus-ci", "line 1"),
        ("[tool.primus-ci.suites.a]", "'tests' is missing"),
        ("[tool.primus-ci.suites.a]\ntests = 't'", "suites.a.tests: expected a list"),
        ("[tool.primus-ci.suites.a]\ntests = ['t']", "nothing matches t"),
        ("[tool.primus-ci.suites.a]\ntests = ['.']\ncadence = 'daily'", "'nightly', got 'daily'"),
        ("[[tool.primus-ci.rules]]\npaths = ['a']\nsuites = ['al']", "did you mean 'all'?"),
        ("[tool.primus-ci]\nalternatives = ['x']", "no entry points in 'x'"),
        ("[tool.primus-ci.coverage]\ntiers = [50, 80]", "the higher first"),
    ],
)
def test_a_bad_configuration_exits_2(ci, write, toml, cause):
    write({"pyproject.toml": toml + "\n"})
    done = ci("select-tests", stdin="a.py")
    assert done.status == 2
    assert cause in done.err


def test_it_needs_only_the_standard_library_and_starts_quickly():
    code = (
        "import sys, time; sys.path.insert(0, sys.argv[1]); import primus_ci, pkgutil, importlib\n"
        "primus_ci.main(['--help']); print(time.process_time(), file=sys.stderr)\n"
        "for module in pkgutil.walk_packages(primus_ci.__path__, 'primus_ci.'):\n"
        "    module.name.endswith('__main__') or importlib.import_module(module.name)\n"
    )
    command = [sys.executable, "-I", "-S", "-B", "-c", code, str(Path(primus_ci.__file__).parents[1])]
    assert float(subprocess.run(command, check=True, capture_output=True).stderr) < 0.3
