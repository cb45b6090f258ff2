import json
import subprocess
import sys
from pathlib import Path

import pytest


def lcov(files):
    """From {path: (lines, the covered ones)}."""
    return "".join(
        f"SF:{path}\n" + "".join(f"DA:{n},{int(n in hit)}\n" for n in range(1, size + 1)) + "end_of_record\n"
        for path, (size, hit) in files.items()
    )


def rows(data):
    listed = [row for package in data["packages"] for row in [package, *package["subpackages"]]]
    return [(row["name"], row["covered"], row["lines"]) for row in listed]


def test_all_three_formats_and_their_union_agree_with_coverage_py(ci, write):
    branches = '"""Doc."""\ndef f(x):\n    if x:\n        return 1\n    y = 2\n    return y\n'
    write(
        {
            "src/pkg/__init__.py": "",
            "src/pkg/sub/__init__.py": branches + "if f:  # pragma: no cover\n    pass\n",
            "src/pkg/untouched.py": "a = 1\nb = 2\n",
            "measure.py": "import coverage, sys, importlib\n"
            "sys.path.insert(0, 'src')\n"
            "for name, x in [('unit', 0), ('e2e', 1)]:\n"
            "    c = coverage.Coverage(data_file=f'.coverage.{name}', source=['src/pkg'], branch=True)\n"
            "    c.start(); importlib.reload(importlib.import_module('pkg.sub')).f(x); c.stop(); c.save()\n"
            "    c.json_report(outfile=f'{name}.json'); c.xml_report(outfile=f'{name}.xml')\n"
            "    c.lcov_report(outfile=f'{name}.lcov')\n"
            "c = coverage.Coverage(); c.combine(); c.json_report(outfile='both.json')\n",
        }
    )
    subprocess.run([sys.executable, "measure.py"], check=True)
    truth = {name: json.loads(Path(f"{name}.json").read_text())["totals"] for name in ("unit", "e2e", "both")}
    assert truth["both"]["covered_lines"] > truth["unit"]["covered_lines"] > truth["e2e"]["covered_lines"]
    for unit, e2e in [("json", "xml"), ("xml", "lcov"), ("lcov", "json")]:
        data = ci("coverage", f"unit.{unit}", f"e2e.{e2e}", "--json").json
        assert (data["covered"], data["lines"]) == (
            truth["both"]["covered_lines"],
            truth["both"]["num_statements"],
        )
        assert {name: column["covered"] for name, column in data["columns"].items()} == {
            name: truth[name]["covered_lines"] for name in ("unit", "e2e")
        }
        assert rows(data) == [("pkg", 5, 7), ("pkg/sub", 5, 5)]
        assert data["notes"] == []


def test_untouched_files_count(ci):
    report = lcov({"p/a.py": (90, range(100)), "p/b.py": (910, ())})
    assert ci("coverage", "-", "--json", stdin=report).json["percent"] == 9


def test_a_column_that_leaves_files_out_is_not_flattered(ci, write):
    write({"u1": lcov({"p/a.c": (4, [1])}), "u2": lcov({"p/a.c": (4, [2]), "p/b.c": (6, ())})})
    write({"e": lcov({r"C:\build\p\a.c": (4, [2, 3])})})
    data = ci("coverage", "unit=u*", "e2e=e", "--json").json
    assert (data["percent"], data["columns"]["unit"]["percent"], data["columns"]["e2e"]["percent"]) == (
        30,
        20,
        20,
    )


def test_what_could_mislead_is_noted(ci, write):
    write({"p/__init__.py": "", "p/a.py": "x", "p/never.py": "x"})
    write({"a": lcov({"p/a.py": (1, [1])}), "b": lcov({"other/a.py": (1, [1])})})
    first, second = ci("coverage", "a", "b", "--json").json["notes"]
    assert "paths differ" in first
    assert "p/never.py" in second


def test_rows_order_tiers_notes_and_baseline(ci, write):
    files = {
        "setup.py": (2, ()),
        "packages/x/src/x/loose.py": (10, [1]),
        "packages/x/src/x/low/a.py": (10, [1, 2]),
        "packages/x/src/x/high/deep/a.py": (10, range(9)),
        "packages/x/src/x/key/a.py": (10, ()),
        "best/a.py": (10, range(11)),
        "web/app/src/ui/a.ts": (10, range(6)),
    }
    note = "word " * 20 + "a|b"
    write(
        {
            "now": lcov(files),
            "before": lcov({"best/a.py": (10, range(6)), "gone/a.py": (10, ())}),
            "pyproject.toml": f'[tool.primus-ci.coverage]\npriority = ["x/key"]\nnotes.best = "{note}"',
        }
    )
    data = ci("coverage", "now", "--baseline", "before", "--json").json
    assert rows(data) == [
        *[("x", 11, 40), ("x/key", 0, 10), ("x/high", 8, 10), ("x/low", 2, 10)],
        *[("best", 10, 10), ("web/app", 5, 10), ("web/app/ui", 5, 10)],
    ]
    assert [(row["tier"], row["change"]) for row in data["packages"]] == [
        ("poor", None),
        ("good", 50),
        ("fair", None),
    ]
    assert (data["lines"], data["change"]) == (62, pytest.approx(100 * 26 / 62 - 25))
    shown = ci("coverage", "now", "--baseline", "before").out
    assert all(text in shown for text in ["word<br>word", r"a\|b", "+50.0", "100.0% 🟢"])
    assert "loose.py" not in shown


def test_rounding_never_passes_a_threshold(ci):
    report = lcov({"p/a.c": (10_000, range(10_000))})
    done = ci("coverage", "-", "--fail-under", "100", stdin=report)
    assert done.status == 1
    assert "Coverage: 99.9%" in done.out
    assert "99.99% (9,999 of 10,000 lines)" in done.err
    assert ci("coverage", "-", "--fail-under", "99.99", stdin=report).status == 0


def test_cobertura_counts_a_line_once(ci):
    def lines(*pairs):
        return "<lines>" + "".join(f'<line number="{n}" hits="{hits}"/>' for n, hits in pairs) + "</lines>"

    def methods(*pairs):
        return f"<methods><method>{lines(*pairs)}</method></methods>"

    report = (
        '<!DOCTYPE coverage SYSTEM "coverage-04.dtd"><coverage lines-valid="90">'
        f'<class filename="a.ts">{methods((1, 1), (2, 1))}{lines((2, 1), (3, 0), (4, 0))}</class>'
        f'<class filename="a.ts">{lines((3, "1e3"))}</class>'
        f'<class filename="b.cpp">{methods((1, 0))}</class></coverage>'
    )
    data = ci("coverage", "-", "--json", stdin=report).json
    assert (data["covered"], data["lines"], data["notes"]) == (2, 4, ["- declares 90 lines but lists 5."])


def test_a_docstring_that_old_coverage_py_lists_is_not_counted(ci):
    entry = {"executed_lines": [1, 3], "missing_lines": [4], "summary": {"covered_lines": 1}}
    assert ci("coverage", "-", "--json", stdin=json.dumps({"files": {"a.py": entry}})).json["percent"] == 50


def test_changed_lines(ci, write, git):
    write({"p/old.c": "".join(f"line {n}\n" for n in range(9)), "p/same.c": "a\n"})
    git.commit()
    git("switch", "-c", "work")
    git("mv", "p/old.c", "p/né w.c")
    kept = Path("p/né w.c").read_text().replace("line 1", "++ b/p/same.c")
    write({"p/né w.c": kept + "x\ny\nnot a statement\n", "p/unbuilt.c": "a\n"})
    git.commit()
    write({"p/untracked.c": "a\n"})
    report = lcov({"p/né w.c": (11, [1, 2]), "p/same.c": (1, ()), "p/untracked.c": (1, [1])})
    changed = ci("coverage", "-", "--changed", "main...HEAD", "--json", stdin=report).json["changed"]
    assert [(row["file"], row["lines"], row["missing"]) for row in changed["files"]] == [
        ("p/né w.c", 3, [10, 11])
    ]
    assert changed["unmeasured"] == ["p/unbuilt.c"]
    done = ci("coverage", "-", "--changed", "main", "--fail-under-changed", "51", stdin=report)
    assert done.status == 1
    assert "50.0% of 4" in done.out
    assert "10-11" in done.out
    assert (
        ci("coverage", "-", "--changed", "HEAD..HEAD", "--fail-under-changed", "51", stdin=report).status == 0
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("SF:a\nDA:1,1\n", "cut short"),
        ("SF:a\nDA:x\nend_of_record", "line 2"),
        ('{"files": {"a.py": {"exec', "cut short"),
        ('{"files": {"a.py": {}}}', "a.py lacks"),
        ('{"files": {}}', "measures no lines"),
        ("<testsuite/>", "not a Cobertura"),
        ("<coverage><project/></coverage>", "Clover"),
        ('<coverage><class filename="a"><line number="1"/></class></coverage>', "'hits'"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><coverage/>', "entities are refused"),
        ("SQLite format 3\0", "coverage json"),
        ("hello", "not coverage.py JSON, Cobertura XML or LCOV"),
    ],
)
def test_a_bad_report_is_refused(ci, write, content, cause):
    write({"report": content})
    done = ci("coverage", "report")
    assert (done.status, done.out) == (2, "")
    assert "report: " in done.err
    assert cause in done.err
