"""Small stand-ins for the files, models and data sets that the manual's reader brings or downloads."""

import gzip
import shutil
import tomllib
from pathlib import Path

from tokenizers import Tokenizer

from harness.chats import chat, write_records, write_tokenizer
from harness.fixtures import SMALL
from harness.manual import ROOT, files
from harness.sources import random_model, save_ernie

# Only models that anyone may download, so that a command which needs a gated one fails here too.
HUB_MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
EXPERIMENT = "model: {preset: tiny}\ndata: {files: corpus.jsonl}\n"
TEXTS = [{"text": f"Line {number} of a corpus, in which every line is short."} for number in range(200)]
CHATS = [chat(f"What is {number} and one?", f"It is {number + 1}.") for number in range(200)]


def write_shared() -> None:
    """All but a page's own files, in the working folder."""
    for name in ("experiment.yaml", "job.yaml", "a.yaml", "b.yaml"):
        Path(name).write_text(EXPERIMENT)
    for name in ("corpus.jsonl", "code.jsonl"):
        write_records(name, [{"text": f"{name}: {each['text']}"} for each in TEXTS])
    Path("web.jsonl.gz").write_bytes(gzip.compress(Path("corpus.jsonl").read_bytes()))
    Path("books").mkdir()
    Path("books/one.txt").write_text("\n".join(each["text"] for each in TEXTS))
    write_records("chats.jsonl", CHATS)
    write_records("other.jsonl", [chat(f"What is {number}?", "A number.") for number in range(20)])
    write_records("scored.jsonl", [each | {"score": 0.5} for each in CHATS])
    write_models()
    _write_benchmarks()
    for name in ("examples", "benchmarks/workloads"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("generated"))
    for name in ("docs", "README.md"):  # the corpus of examples/pretraining
        Path(name).symlink_to(ROOT / name)


def write_own(page: Path) -> None:
    for name, text in files(page).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    if "pyproject.toml" in files(page):
        _install_backend()


def _install_backend() -> None:
    """Into `site`, which is on the path of the `cli` fixture's processes."""
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    ((name, target),) = project["entry-points"]["primus.backends"].items()
    (info := Path(f"site/primus_{name}-{project['version']}.dist-info")).mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(f"[primus.backends]\n{name} = {target}\n")
    shutil.move(f"{target.partition(':')[0]}.py", "site")


def write_models() -> None:
    """`hub` is the Hub's cache."""
    Path("small.yaml").write_text(SMALL)
    for name, width in (("my_model", 32), ("my_teacher", 64)):
        random_model(f"model.max_positions=8192 model.vocab_size=416 model.hidden_size={width}", name)
        # As any published one, the tokenizer must not fit the preset `tiny`.
        tokenizer = Tokenizer.from_file(file := f"{write_tokenizer(name)}/tokenizer.json")
        tokenizer.add_tokens([f"word{number}" for number in range(tokenizer.get_vocab_size(), 416)])
        tokenizer.save(file)
    Path("small.yaml").unlink()
    save_ernie()
    write_tokenizer("ernie_model")
    for number, name in enumerate(HUB_MODELS):
        repository, commit = Path(f"hub/models--{name.replace('/', '--')}"), str(number) * 40
        shutil.copytree("my_model", repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)


def _write_benchmarks() -> None:
    """`datasets` takes a folder of the same name in the place of a data set on the Hub."""
    swag = {"activity_label": "Sums", "ctx_a": "One and one", "ctx_b": "is", "endings": ["two", "one"]}
    arc = {"question": "One and one?", "choices": {"text": ["two", "one"], "label": ["A", "B"]}}
    for name, subset, record in (
        ("Rowan/hellaswag", "default", swag | {"label": "0"}),
        ("allenai/ai2_arc", "ARC-Easy", arc | {"answerKey": "A"}),
    ):
        Path(name).mkdir(parents=True)
        write_records(f"{name}/all.jsonl", [record] * 4)
        splits = [{"split": split, "path": "all.jsonl"} for split in ("train", "validation", "test")]
        configs = [{"config_name": subset, "data_files": splits}]
        Path(name, "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
