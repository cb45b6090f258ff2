"""`primus generate`."""

import itertools
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from primus_core.data.messages import Message, said
from primus_core.data.records import Record
from primus_core.errors import ConfigError
from primus_core.extras import missing_extra
from primus_core.inference.prompts import Prompt, Prompter, read_prompts
from primus_core.inference.source import Source, find_source
from primus_core.settings.layers import absolute


def generate(arguments: Namespace) -> None:
    if missing := missing_extra("generate"):
        raise ConfigError(missing)
    settings = _settings(arguments)
    source = find_source(arguments.source, arguments.step, arguments.overrides)
    prompter = Prompter(source, arguments.chat, arguments.system)
    interactive = arguments.prompt is None and not arguments.prompts and sys.stdin.isatty()
    # All are checked before the model is loaded, which takes long.
    prompts = [] if interactive else list(map(prompter, _records(arguments, source)))
    if not (prompts or interactive):
        raise ConfigError(f"{arguments.prompts} holds no prompt")

    from primus_core.inference.model import load_model, seed_sampling

    with source.for_transformers() as name:
        printer = _Printer(load_model(name, arguments.device), prompter, settings, as_json=arguments.json)
        seed_sampling(arguments.seed)
        if interactive:
            _converse(printer, prompter)
        for batch in itertools.batched(prompts, arguments.batch_size):
            printer.answer(batch, titled=len(prompts) > 1)


def _settings(arguments: Namespace) -> dict[str, Any]:
    """Those that replace the model's own."""
    named = {name: getattr(arguments, name) for name in ("temperature", "top_p", "top_k")}
    sampling = {name: value for name, value in named.items() if value is not None}
    if sampling.get("temperature", 0) < 0 or not 0 < sampling.get("top_p", 1) <= 1:
        raise ConfigError("--temperature is 0 or more, and --top-p is above 0 and at most 1")
    if arguments.temperature == 0 and len(sampling) > 1:
        raise ConfigError("--temperature 0 takes the likeliest token, so --top-p and --top-k have no effect")
    if arguments.temperature == 0:
        return {"max_new_tokens": arguments.max_tokens, "do_sample": False}
    return {"max_new_tokens": arguments.max_tokens} | (sampling and sampling | {"do_sample": True})


def _records(arguments: Namespace, source: Source) -> Iterator[Record]:
    if arguments.prompts:
        return read_prompts(absolute(arguments.prompts, Path.cwd()), source.data)
    if arguments.prompt is None:
        return iter([Record("standard input", {"prompt": sys.stdin.read().removesuffix("\n")})])
    return (Record("--prompt", {"prompt": text}) for text in arguments.prompt)


class _Printer:
    def __init__(self, model: Any, prompter: Prompter, settings: dict[str, Any], *, as_json: bool) -> None:
        self._model, self._prompter, self._settings, self._as_json = model, prompter, settings, as_json
        self._printed = 0

    def answer(self, prompts: tuple[Prompt, ...], *, titled: bool = False) -> str:
        """Prints each answer, the first as it is generated. Returns the last."""
        from primus_core.inference.model import generate

        def stream(tokens: list[int]) -> None:
            self._print(self._prompter.answer(prompts[0], tokens).rstrip("\ufffd"))  # half of a character

        self._begin(prompts[0], titled)
        rows, stops = [each.tokens for each in prompts], self._prompter.stops
        answers = generate(self._model, rows, stops, self._settings, None if self._as_json else stream)
        for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            text = self._prompter.answer(prompt, answer.tokens)
            if self._as_json:
                reason = "stop" if answer.finished else "length"
                line = {"prompt": prompt.given, "completion": text, "finish_reason": reason}
                print(json.dumps(line), flush=True)
                continue
            if number:
                self._begin(prompt, titled)
            self._print(text + "\n" + "\n" * titled)
            if self._prompter.chat and not answer.finished:
                print(f"note: cut off after {len(answer.tokens)} tokens (--max-tokens)", file=sys.stderr)
        return text

    def _begin(self, prompt: Prompt, titled: bool) -> None:
        self._printed = 0
        if titled and not self._as_json:
            asked = prompt.given if isinstance(prompt.given, str) else prompt.given[-1]["content"]
            print("> " + asked.replace("\n", "\n> "), flush=True)

    def _print(self, text: str) -> None:
        print(text[self._printed :], end="", flush=True)
        self._printed = max(self._printed, len(text))


def _converse(printer: _Printer, prompter: Prompter) -> None:
    print("Type a prompt. Ctrl-D ends.", file=sys.stderr)
    history: list[Message] = []
    while True:
        try:
            if not (text := input("> ")).strip():
                continue
        except EOFError:
            print()
            return
        history.append(said("user", text))
        record = Record("the prompt", {"messages": history} if prompter.chat else {"prompt": text})
        history.append(said("assistant", printer.answer((prompter(record),))))
