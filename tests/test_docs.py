"""The manual and the examples stay true."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


def test_the_list_of_keys_is_the_schemas():
    assert (ROOT / "docs/keys.md").read_text() == runpy.run_path(ROOT / "docs/make_keys.py")["page"]()


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "path",
    [*ROOT.glob("examples/*.yaml"), *ROOT.glob("benchmarks/workloads/*.yaml")],
    ids=lambda path: path.stem,
)
def test_examples_are_valid(primus, path):
    result = primus(["config", "check", str(path)], "megatron")
    assert result.code == 0, result.err


@pytest.mark.parametrize("page", ["README.md", "docs/experiments.md", "docs/data.md", "docs/models.md"])
def test_experiments_in_the_manual_are_valid(primus, page):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        Path("block.yaml").write_text(block)
        result = primus("config check block.yaml", "megatron")
        assert result.code == 0, result.err
