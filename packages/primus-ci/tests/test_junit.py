import bz2
import gc
import gzip
import io
import lzma
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

PASS = '<testcase classname="c" name="ok" time="1.5"/>'
FAIL = '<testcase classname="c" name="bad"><failure message="1 != 2">trace</failure></testcase>'
KEYS = ("tests", "passed", "failed", "errors", "skipped", "flaky")


def suite(*cases, attributes=""):
    return f"<testsuite {attributes}>{''.join(cases)}</testsuite>"


def case(body="", attributes='classname="c" name="t"'):
    return f"<testcase {attributes}>{body}</testcase>"


def counts(done):
    return tuple(done.json[key] for key in KEYS)


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (
            f"<testsuites>{suite(PASS, suite(suite(FAIL)))}</testsuites>",
            (2, 1, 1, 0, 0, 0),
        ),
        (suite(PASS), (1, 1, 0, 0, 0, 0)),
        (FAIL, (1, 0, 1, 0, 0, 0)),
        (
            suite(*(case(body, "") for body in ["<failure/>", "", "<error/>", "<skipped/>"])),
            (4, 1, 1, 1, 1, 0),
        ),
        (suite(case("", 'name="" time="" line=""'), attributes='tests="" time=""'), (1, 1, 0, 0, 0, 0)),
        (case("<skipped/><error/><failure/>"), (1, 0, 0, 1, 0, 0)),
        (case("<failure/><failure/><skipped/>"), (1, 0, 1, 0, 0, 0)),
        (suite(case("", 'status="disabled"'), case("", 'status="fail"')), (2, 0, 1, 0, 1, 0)),
        (suite(PASS, '<error message="set-up"/>'), (2, 1, 0, 1, 0, 0)),
        ('<j:testsuite xmlns:j="u"><j:testcase><j:failure/></j:testcase></j:testsuite>', (1, 0, 1, 0, 0, 0)),
        (suite(PASS, PASS), (2, 2, 0, 0, 0, 0)),
        # Surefire's retries, then Gradle's, then those of pytest-rerunfailures.
        (case("<flakyFailure><stackTrace>x</stackTrace></flakyFailure>"), (1, 1, 0, 0, 0, 1)),
        (case("<failure/><rerunFailure/>"), (1, 0, 1, 0, 0, 0)),
        (suite(case("<failure/>"), PASS, case()), (2, 2, 0, 0, 0, 1)),
        (suite(case(), case(), case(), attributes='name="pytest" tests="1"'), (1, 1, 0, 0, 0, 1)),
        (suite(case(), case("<failure/>"), attributes='name="pytest" tests="1"'), (1, 0, 1, 0, 0, 0)),
        # A namesake that is no retry hides no failure.
        (suite(suite(case("<failure/>")), suite(case())), (2, 1, 1, 0, 0, 0)),
        (suite(case("<failure/>", 'name="t"'), case("", 'name="t"')), (2, 1, 1, 0, 0, 0)),
        (suite(case("<failure/>"), case("<skipped/>")), (1, 0, 1, 0, 0, 0)),
    ],
)
def test_each_case_counts_once(ci, xml, expected):
    assert counts(ci("junit", "-", "--json", stdin=xml)) == expected


def test_a_real_pytest_report(ci, write):
    source = (
        "import pytest\n"
        "@pytest.fixture\n"
        "def leaky():\n"
        "    yield\n"
        "    raise OSError\n"
        "def test_fails():\n"
        "    x = 1\n"
        "    assert x == 2, '50%: a, b'\n"
        "def test_fails_twice(leaky): assert 0\n"
        "def test_passes(): pass\n"
        "def test_skips(): pytest.skip()\n"
    )
    write({"t/test_a.py": source})
    subprocess.run(
        [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--junitxml=r.xml"], check=False
    )
    done = ci("junit", "r.xml", "--json", "--annotations")
    assert counts(done) == (4, 1, 1, 1, 1, 0)
    first = done.err.splitlines()[0]
    assert first.startswith("::error file=t/test_a.py,line=8,title=t.test_a%3A%3Atest_fails::")
    assert "50%25: a, b%0A" in first


@pytest.mark.parametrize(
    ("attributes", "details", "place"),
    [
        ('file="t/a.py" line="3"', "", ("t/a.py", 3)),
        ('file="t/a.py" line="3"', "lib/b.py:9: in f\na.py:7: in test", ("t/a.py", 7)),
        ("", 'File "/v/site-packages/t/a.py", line 1\nFile "/elsewhere/t/a.py", line 5', ("t/a.py", 5)),
        ("", r"at f (C:\build\t\a.py:12:4)", ("t/a.py", 12)),
        ("", "/usr/lib/other.py:3", (None, None)),
    ],
)
def test_failures_are_located(ci, write, attributes, details, place):
    write({"t/a.py": ""})
    [failure] = ci("junit", "-", "--json", stdin=case(f"<failure>{details}</failure>", attributes)).json[
        "failures"
    ]
    assert (failure["file"], failure["line"]) == place


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ("", "empty"),
        (suite(PASS)[:-5], "cut short"),
        (gzip.compress(suite(PASS).encode(), mtime=0)[:-9], "cannot unpack"),
        ("<html/>", "its root is <html>"),
        ("3 passed", "not XML"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><testsuite name="&x;"/>', "entities are refused"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "good.xml">]><testsuite>&x;</testsuite>', "entities are refused"),
        ('<!DOCTYPE a [<!ENTITY % x "y">]><testsuite/>'.encode("utf-16"), "entities are refused"),
    ],
)
def test_an_unreadable_report_never_passes(ci, write, content, cause):
    write({"good.xml": suite(PASS)} | ({} if content is None else {"bad.xml": content}))
    done = ci("junit", "good.xml", "bad.xml")
    assert done.status == 2
    assert cause in done.err
    assert done.out.startswith("## ❌ Tests: 1 report unreadable, 1 passed")
    assert ci("junit", "good.xml", "bad.xml", "--json").json["status"] == "broken"


@pytest.mark.parametrize(
    ("xml", "status", "checked"),
    [
        (suite(PASS), "passed", 0),
        (suite(PASS, FAIL), "failed", 1),
        (suite(PASS, case("<error/>")), "failed", 1),
        (suite(), "empty", 1),
        (suite(attributes='tests="6" failures="1"'), "failed", 1),
        (case("<skipped/>"), "skipped", 0),
        (case("<flakyFailure/>"), "passed", 0),
        (suite(case("<failure/>"), case()), "passed", 1),  # could be two tests of one name
    ],
)
def test_status_and_check(ci, xml, status, checked):
    done = ci("junit", "-", "--json", stdin=xml)
    assert (done.status, done.json["status"]) == (0, status)
    done = ci("junit", "-", "--check", stdin=xml)
    assert done.status == checked
    assert ("✅" in done.out) == (status == "passed")


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("r.xml", data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("utf-8", "cp1252").encode("cp1252"),
        lambda text: text.replace("utf-8", "utf-16").encode(),
        lambda text: ("\n" + text).replace("\n", "\r\n").encode(),
        lambda text: text.replace("é", "\x1b[31mé&#27;[0m\x07&#0;").encode(),
        lambda text: gzip.compress(text.encode(), mtime=0),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
        lambda text: zipped(text.encode()),
    ],
)
def test_however_it_was_saved(ci, save):
    text = '<?xml version="1.0" encoding="utf-8"?>\n' + case("<failure>é\nx</failure>", 'name="café"')
    done = ci("junit", "-", stdin=save(text))
    assert "café: é" in done.out
    assert done == ci("junit", "-", stdin=text)


@pytest.mark.parametrize("save", [bytes, gzip.compress])
def test_a_report_past_the_size_limit_is_refused(ci, monkeypatch, save):
    monkeypatch.setattr("primus_ci.inputs.MAX_MEBIBYTES", 1)
    report = suite(PASS).encode().ljust(2**20)
    assert ci("junit", "-", stdin=save(report)).status == 0
    refused = ci("junit", "-", stdin=save(report + b" "))
    assert (refused.status, "more than 1 MiB" in refused.err) == (2, True)


def test_rows_times_and_slowest(ci, write):
    write(
        {
            "r/a.xml": suite(case("", 'name="long" time="3,723.0"'), case("", 'name="short" time="0,5"')),
            "r/b.xml": suite(PASS, case("", 'name="odd" time="NaN"'), attributes='time="59.996"'),
        }
    )
    done = ci("junit", "r/*.xml", "r/a.xml", "--slowest", "2", "--json").json
    assert [(row["file"], row["seconds"]) for row in done["reports"]] == [
        ("r/a.xml", 3723.5),
        ("r/b.xml", 59.996),
    ]
    assert [test["name"] for test in done["slowest"]] == ["long", "c::ok"]
    assert "not numbers" in done["notes"][0]
    shown = ci("junit", "r/*.xml").out
    assert all(text in shown for text in ["1h 2m 3s", "1m 0s", "**1h 3m 3s**", "1.5s"])


def test_a_hundred_thousand_cases_take_linear_time(ci, request):
    # Only the large report sets off full collections, which would also walk all that other tests have imported.
    gc.collect()
    gc.freeze()
    request.addfinalizer(gc.unfreeze)

    def cpu_seconds(size):
        cases = (
            case(
                "<failure message='no'>t.py:3: no</failure>" * (i % 50 == 0),
                f'classname="m" name="t{i}" time=".1"',
            )
            for i in range(size)
        )
        Path("big.xml").write_text(suite(*cases))
        start = time.process_time()
        done = ci("junit", "big.xml", "--json")
        seconds = time.process_time() - start
        assert (done.json["tests"], done.json["failed"]) == (size, size // 50)
        return seconds

    small, large = cpu_seconds(25_000), cpu_seconds(100_000)
    assert large < 8 * small  # linear gives 4, quadratic 16
    if sys.gettrace() is None:  # coverage slows it several times
        assert large < 3


def test_declared_tests_that_are_not_listed_fail_the_check(ci, write):
    write({"a.xml": '<testsuite name="pytest" tests="500"><testcase name="a"/></testsuite>'})
    done = ci("junit", "--check", "a.xml")
    assert (done.status, "499 declared but not listed" in done.out) == (1, True)
    assert ci("junit", "a.xml").status == 0


def test_pytests_subtests_pass_the_check(ci, write):
    write({"test_a.py": "def test(subtests):\n  for n in range(3):\n    with subtests.test(n=n): pass"})
    command = [sys.executable, "-m", "pytest", "--junitxml=a.xml", "--disable-plugin-autoload"]
    subprocess.run(command, check=True, capture_output=True)
    done = ci("junit", "--check", "a.xml")
    assert (done.status, "declares 4 tests but lists 1" in done.out) == (0, True)
