"""Where the tests depart from what the manual prints. They run every other command and program as it is."""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from harness.manual import Command, Program, name_of
from primus_core.settings.dotted import flatten

# The most that a run gets of each size. Its other keys, and so its layout, stay as the page has them.
SIZES = {
    "data.seq_length": 256,
    "train.global_batch_size": 8,
    "train.micro_batch_size": 2,
    "train.epochs": 1,
    "eval.steps": 2,
}
# The same for a model without weights. One with weights has a stand-in: see manual_inputs.py.
WIDTHS = {
    "model.num_layers": 4,
    "model.hidden_size": 64,
    "model.ffn_hidden_size": 64,
    "model.num_heads": 4,
    "model.num_kv_heads": 2,
    "model.head_dim": 16,
    "model.vocab_size": 384,
    "model.moe.experts": 16,
    "model.moe.ffn_hidden_size": 16,
    "model.moe.shared_ffn_hidden_size": 16,
    "model.latent_attention.q_rank": 32,
    "model.latent_attention.kv_rank": 32,
    "model.latent_attention.rope_dim": 8,
    "model.latent_attention.value_dim": 16,
}


def overrides(handler: str, settings: dict | None) -> list[str]:
    """All that the tests add to a command. `settings` are its experiment's, as the page gives them."""
    if handler == "generate:generate":
        return ["--max-tokens=8"]
    if settings and handler == "train:train":
        return _smaller(settings) + _shorter(settings["train"])
    if settings and handler.startswith("bench:"):
        return [*_smaller(settings), "--train.steps=4"]
    return []


def _smaller(settings: dict) -> list[str]:
    given, parallel, launch = flatten(settings), settings["parallel"], settings["launch"]
    replicas = max(launch["nodes"] * (launch["processes"] or 1) // parallel["pipeline"], parallel["expert"])
    # The least that the page's layout and model allow.
    least = {
        "model.num_layers": parallel["pipeline"],
        "model.moe.experts": parallel["expert"],
        "model.num_kv_heads": WIDTHS["model.num_heads"] if settings["model"]["latent_attention"] else 0,
        "train.global_batch_size": replicas * SIZES["train.micro_batch_size"],
    }
    limits = SIZES | ({} if given["model.from"] else WIDTHS)
    limits = {key: max(limit, least.get(key, 0)) for key, limit in limits.items()}
    sizes = [f"--{key}={limit}" for key, limit in limits.items() if (given.get(key) or 0) > limit]
    return [*sizes, "--launch.device=cpu"]


def _shorter(train: dict) -> list[str]:
    """The logarithm keeps the order, so that a longer run still resumes a shorter one."""
    if train["epochs"] or train["tokens"] or train["steps"] <= 10:
        return []
    return [f"--train.steps={int(math.log(train['steps']))}"]


@dataclass(frozen=True)
class NotRun:
    pages: str
    pattern: str
    instead: Literal["planned", "parsed", "names"]
    """`planned` adds --dry-run. `parsed` goes through the program's own parser, and for pytest its collection.
    `names` is the least, which every command gets: the packages, extras and paths that it names must exist.
    """
    reason: str

    def covers(self, page: Path, step: Command | Program) -> bool:
        return fnmatch(name_of(page), self.pages) and bool(re.search(self.pattern, step.text))


NOT_RUN = (
    NotRun("docs/cluster.md", r"^primus train job.yaml +#", "planned", "submits a job for 32 GPUs"),
    NotRun("docs/cluster.md", r"^NNODES=2 ", "planned", "needs a second node, and names a host"),
    NotRun("docs/cluster.md", r"^primus preflight job.yaml", "parsed", "asks Slurm for 32 GPUs"),
    NotRun("docs/projection.md", r" --measure\b", "parsed", "times layers on a GPU"),
    NotRun("docs/results.md", r"\| xargs primus config check", "parsed", "needs a clone of AMD's Primus"),
    NotRun("docs/*.md", r"benchmarks/[\w/]+\.py", "parsed", "a measurement, most often of a GPU"),
    NotRun("*", r"(^|uv run .*)pytest\b", "parsed", "would run the tests from within a test"),
    NotRun("CONTRIBUTING.md", r"^\.ci/run", "names", "would run the tests from within a test"),
    NotRun("CONTRIBUTING.md", r"^for script in docs/make_", "names", "test_docs.py runs the generators"),
    NotRun("CONTRIBUTING.md", r"mkdocs serve", "names", "never ends; test_docs.py builds the site"),
    NotRun("*", r"\b(pip install|uv sync|uv tool install) ", "names", "downloads; test_install.py installs"),
    NotRun("docs/*.md", r"^(source \.venv/|echo triton >)", "names", "a part of installing"),
    NotRun("docs/maxtext.md", r"--extra cuda ", "planned", "installs JAX for a GPU"),
    NotRun("docs/kernel-design.md", r"^compute-sanitizer ", "names", "needs a GPU"),
    NotRun("docs/export.md", r"convert_hf_to_gguf|^llama-cli ", "names", "needs llama.cpp"),
    NotRun("docs/api.md", r"^(class |def |type |@)", "names", "a signature, generated from the code"),
)


def not_run(page: Path, step: Command | Program) -> NotRun | None:
    return next((each for each in NOT_RUN if each.covers(page, step)), None)
