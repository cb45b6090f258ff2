"""The text of the manual, and the examples, stay true. The test_manual files have its commands."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from harness.manual import PAGES, ROOT, blocks, name_of
from harness.manual_inputs import write_models
from harness.manual_reader import stay_on_this_machine
from harness.tiers import nightly, slow

from primus_core.backends.registry import require_backend
from primus_core.config import keys

# Their YAML is that of GitHub's workflows.
NO_EXPERIMENTS = (ROOT / "docs/ci.md", ROOT / "packages/primus-ci/README.md")


@pytest.mark.parametrize("name", ["keys", "commands", "api", slow("compatibility"), nightly("families")])
def test_a_generated_page_is_current(workdir, name):
    page = runpy.run_path(ROOT / f"docs/make_{name}.py")["page"]()
    assert (ROOT / f"docs/{name}.md").read_text() == page, f"run docs/make_{name}.py"


def test_the_site_builds_without_a_warning_and_its_search_knows_the_usual_terms(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stderr
    index = (tmp_path / "search/search_index.json").read_text()
    terms = ("activation checkpointing", "gradient accumulation", "MLA", "GQA", "all-gather", "ZeRO")
    assert [term for term in terms if term not in index] == []


def test_the_pages_that_the_source_names_exist():
    folders = ("packages/*/src", "benchmarks", "examples", "tests/harness")
    files = [path for each in folders for kind in ("py", "yaml") for path in ROOT.glob(f"{each}/**/*.{kind}")]
    named = {name for path in (*files, *PAGES) for name in re.findall(r"\bdocs/[\w-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_symptoms_quote_real_messages():
    quoted = re.findall(r'"([^"]+)"', (ROOT / "docs/troubleshooting.md").read_text())
    sources = [path.read_text() for path in ROOT.glob("packages/*/src/**/*.py")]

    def is_said(text):
        nodes = (node for source in sources if text in source for node in ast.walk(ast.parse(source)))
        return any(isinstance(node, ast.Constant) and text in str(node.value) for node in nodes)

    assert quoted
    assert [text for text in quoted if not is_said(text)] == []


def test_links_lead_somewhere():
    def exists(page, link):
        name, _, anchor = link.partition("#")
        if not (target := page.parent / name if name else page).exists() or not anchor:
            return target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not exists(page, link)] == []


def test_the_keys_that_the_pages_name_exist():
    known = {*keys.fields(), *keys.sections()}
    name = rf"`((?:{'|'.join(keys.sections())})\.[a-z_.]*[a-z_])[`:=]"
    # TorchTitan's page has its own keys, and the changelog those of the past.
    chosen = [page for page in PAGES if page.name not in ("titan.md", "CHANGELOG.md")]
    named = {(page.name, key) for page in chosen for key in re.findall(name, page.read_text())}
    assert named
    assert [(page, key) for page, key in sorted(named) if key not in known] == []


def test_megatrons_flags_set_the_keys_or_are_refused_as_its_page_says(primus):
    text = (ROOT / "docs/from-megatron.md").read_text()
    accepted, refused = (
        re.findall(r"^\| (`--.*) \| (.*) \|$", part, re.M) for part in text.split("are refused,")
    )
    aliases = {(each.native, each.neutral) for each in require_backend("megatron").aliases}
    assert accepted
    assert refused
    for flags, names in accepted:
        natives = [flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", flags)]
        assert set(zip(natives, re.findall(r"`(.*?)`", names), strict=True)) <= aliases
    for flags, advice in refused:
        for flag in re.findall(r"--[\w-]+", flags):
            result = primus(["config", "check", flag, "1"])
            assert result.code == 2, flag
            names = re.findall(r"`([\w.]+)", advice)
            assert any(key in result.err or f"under `{key.split('.')[0]}`" in result.err for key in names), (
                flag
            )


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("benchmarks/workloads/*.yaml")]),
    ids=lambda path: path.stem,
)
def test_examples_are_valid(primus, path):
    result = primus(["config", "check", str(path)], "megatron")
    assert result.code == 0, result.err


@pytest.mark.parametrize("card", ["h100", "mi300x", "mi355x"])
def test_an_example_under_a_hardware_overlay_fits_that_card(primus, card):
    Path("job.yaml").write_text(
        f"extends: [{ROOT}/examples/deepseek_v3.yaml, {ROOT}/examples/hardware/{card}.yaml]"
    )
    assert primus(f"project memory job.yaml --hardware {card} --json").json()["fits"]


@pytest.mark.parametrize(
    "name", [name_of(page) for page in PAGES if blocks(page, "yaml") and page not in NO_EXPERIMENTS]
)
def test_files_in_the_manual_are_valid(primus, name, workdir, monkeypatch):
    stay_on_this_machine(monkeypatch, workdir)
    write_models()
    for block in blocks(ROOT / name, "yaml"):
        Path("block.yaml").write_text(block)
        result = primus(
            "project memory --hardware block.yaml" if "\nbase:" in block else "config check block.yaml"
        )
        assert result.code == 0, result.err
