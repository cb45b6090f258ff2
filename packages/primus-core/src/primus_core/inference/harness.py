"""The tasks of lm-evaluation-harness."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from primus_core.data.chat import load_chat
from primus_core.data.tokenizer import load_tokenizer
from primus_core.errors import ConfigError, suggest
from primus_core.inference.model import load_model
from primus_core.inference.source import Source
from primus_core.model.hub import fetch


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    """With its filter, where the task has several."""
    value: float
    stderr: float | None
    shots: int | None
    samples: int | None


def run_tasks(
    source: Source, names: Sequence[str], *, device: str, batch_size: int, chat: bool, **options: Any
) -> list[Score]:
    """`names` are the harness's own, patterns of those, or YAML files. `options` go to `simple_evaluate`."""
    if source.data.template_options and not chat and not source.checkpoint:
        raise ConfigError("template options need the chat template. Add --chat.")
    manager, tasks = _load_tasks(names)
    # It warns of being given a model and not a name.
    logging.getLogger(HFLM.__module__).addFilter(
        lambda record: "`pretrained` model kwarg" not in str(record.msg)
    )
    with source.for_transformers() as name:
        model = HFLM(
            load_model(name, device),
            backend="causal",
            tokenizer=_tokenizer(source, name, chat),
            batch_size=batch_size,
            chat_template_args=source.data.template_options,
        )
        results = simple_evaluate(
            model, tasks=tasks, task_manager=manager, apply_chat_template=chat, log_samples=False, **options
        )
    return [score for task in results["results"] for score in _scores(task, results)]


def _load_tasks(names: Sequence[str]) -> tuple[Any, list[Any]]:
    """With their data, before the model."""
    files = [name for name in names if name.endswith((".yaml", ".yml"))]
    if lost := [name for name in files if not Path(name).is_file()]:
        raise ConfigError(f"--tasks: there is no file {lost[0]}")
    manager = TaskManager(include_defaults=len(files) < len(names))  # whose index takes seconds to build
    found: list[str] = []
    for name in names:
        if not (matches := [name] if name in files else manager.match_tasks([name])):
            raise ConfigError(
                f"--tasks: lm-evaluation-harness has no {name!r}.{suggest(name, manager.all_tasks)}"
            )
        found += matches
    try:
        loaded = manager.load(found)
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise ConfigError(f"--tasks: cannot load {', '.join(found)}: {error}") from error
    if unsafe := [name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
        raise ConfigError(
            f"--tasks: {unsafe[0]} runs the code that a model writes. Run lm_eval itself on an export."
        )
    inner = {name for children in loaded["group_map"].values() for name in children}
    return manager, [each for name, each in (loaded["groups"] | loaded["tasks"]).items() if name not in inner]


def _tokenizer(source: Source, exported: str, chat: bool) -> Any:
    """As its `tokenizer.json` has it. AutoTokenizer would split text in the way of the model's class."""
    name = exported if source.data.tokenizer == "bytes" else source.data.tokenizer
    folder = Path(str(fetch(name, "tokenizer.json"))).parent
    own = load_tokenizer(source.data.tokenizer)  # which also downloads the files beside that one
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.eos_token = tokenizer.eos_token or own.backend().id_to_token(own.eos)
    if chat:
        tokenizer.chat_template = load_chat(source.data, own).template.source
    return tokenizer


def _scores(task: str, results: dict[str, Any]) -> list[Score]:
    values, found = results["results"][task], []
    samples = results["n-samples"].get(task, {}).get("effective")
    for key, value in values.items():
        metric, comma, filtered = key.partition(",")
        if comma and not metric.endswith("_stderr"):
            error = values.get(f"{metric}_stderr,{filtered}")
            name, stderr = metric if filtered == "none" else key, None if isinstance(error, str) else error
            found.append(Score(task, name, value, stderr, results["n-shot"].get(task), samples))
    return found
