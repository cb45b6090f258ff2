"""The forms that fine-tuning records take, each read as a conversation."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from primus_core.config.data import ANSWERS, QUESTIONS
from primus_core.data.columns import FLAGS, OPTIONS, REASONING, SYSTEM, TOOLS, Columns, strings_in
from primus_core.data.messages import Message, read_message, said
from primus_core.data.records import Advance, Record, read_records, text_in
from primus_core.errors import ConfigError

type Form = tuple[str, ...]

# Each turn is rendered with all before it, so the time grows with the square of this.
MAX_MESSAGES = 2000
_MAIN: list[Form] = [
    ("messages",),
    ("conversations",),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("context", "question", "answers"),
]
# The other pairs count only in a record that has no main form.
FORMS: list[Form] = list(dict.fromkeys([*_MAIN, *itertools.product(QUESTIONS, ANSWERS), ("input", "output")]))
_NAMING_A_FORM = set(itertools.chain(*FORMS)) - {"input", "context"}
_PREFERENCES = ("chosen", "chosen_messages", "rejected", "rejected_messages", "rejected_response")
# A `reasoning` column may only say whether the answer has any.
_SWITCHES = ("true", "false", "on", "off", "yes", "no", "0", "1", "low", "medium", "high")
_LISTED_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["'](?:role|from)["']\s*:\s*["'](\w+)""", re.DOTALL)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    documents: list[Any] | None
    options: dict[str, Any]
    """Variables for the chat template."""

    def answers(self) -> list[int]:
        """The indexes of the messages to train on."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant"
            and index  # a greeting that opens a conversation answers nothing
            and message.get("weight", 1)
            and (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)
        ]


def unnested(record: Record) -> Iterator[Record]:
    """The record itself, or each question of a file in SQuAD's own nesting."""
    match record.fields:
        case {"data": [{"paragraphs": _}, *_] as articles}:
            for article in articles:
                yield from unnested(Record(record.place, article if isinstance(article, dict) else {}))
        case {"paragraphs": list(paragraphs)}:
            for paragraph in paragraphs:
                match paragraph:
                    case {"context": context, "qas": list(asked)} if all(
                        isinstance(each, dict) for each in asked
                    ):
                        yield from (Record(record.place, each | {"context": context}) for each in asked)
                    case _:
                        raise record.error("each of SQuAD's paragraphs needs a context and a list of qas")
        case _:
            yield record


def records_in(path: Path, columns: Columns, advance: Advance, more: Sequence[Form] = ()) -> Iterator[Record]:
    """Under our names for their fields. `more` are further forms that a table's header may have."""
    header = columns.header([*FORMS, ("input_ids",), *more])
    return (
        columns.renamed(each) for whole in read_records(path, advance, header) for each in unnested(whole)
    )


def read_conversation(record: Record, columns: Columns) -> Conversation:
    if not record.fields.keys().isdisjoint(_PREFERENCES) and any(map(record.has, _PREFERENCES)):
        raise _preferences(record, columns)
    forms = _forms(record, columns)
    used = {*itertools.chain(*forms)}
    messages, *others = (_read_form(record, form, columns, used) for form in forms)
    if any(other != messages for other in others):
        names = " and ".join("/".join(form) for form in forms)
        example = ", ".join(f"{name}: {name}" for name in forms[0])
        raise record.error(
            f"{names} give different conversations. Choose one with data.fields, such as {{{example}}}."
        )
    if len(messages) > MAX_MESSAGES:
        raise record.error(f"this conversation has more than {MAX_MESSAGES:,} messages")
    if record.fields.keys() <= used:
        return Conversation(messages, None, None, {})
    _add_system_and_reasoning(record, messages, used)
    tools, documents = (record.listed(_take(record, names, used)) for names in (TOOLS, ("documents",)))
    if not all(isinstance(each, dict) for each in documents):
        raise record.error("""each of 'documents' should look like {"title": "...", "text": "..."}""")
    used |= {*FLAGS, *OPTIONS, "chat_template_kwargs"}
    # A choice of form sets the others aside, and data sets keep the question beside their messages.
    aside = (
        _NAMING_A_FORM
        if columns.sources.keys() & _NAMING_A_FORM
        else {"prompt"}
        if len(forms[0]) == 1
        else set()
    )
    columns.metadata.update(filter(record.has, aside - used))
    texts = [text for each in messages for text in strings_in(each | {"role": None})]
    columns.account_for(record, used | aside, texts, "context" if "context" in used else "system")
    return Conversation(messages, tools or None, documents or None, _options(record))


def _take(record: Record, names: tuple[str, ...], used: set[str]) -> str:
    """The first of these names for one field that the record has."""
    name = next(filter(record.has, names), names[0])
    used.add(name)
    return name


def _add_system_and_reasoning(record: Record, messages: list[Message], used: set[str]) -> None:
    if not messages:
        return
    if messages[0]["role"] != "system" and (system := record.text(_take(record, SYSTEM, used))):
        messages.insert(0, said("system", system))
    last = messages[-1]
    if last["role"] == "assistant":
        thought, own = record.text(_take(record, REASONING, used)), last.get("reasoning_content", "")
        if thought.strip() not in last["content"] + own and thought.lower() not in _SWITCHES:
            last["reasoning_content"] = "\n\n".join(filter(None, [thought, own]))


def _forms(record: Record, columns: Columns) -> list[Form]:
    """Those to read: the user's choice, else whole forms before those with an empty field."""
    present = _forms_among(frozenset(record.fields))
    if chosen := columns.sources.keys() & _NAMING_A_FORM:
        most = max(len(chosen.intersection(form)) for form in FORMS)
        present = [form for form in present if len(chosen.intersection(form)) == most]
    if not present:
        raise columns.no_form(record, "; or ".join(" and ".join(form) for form in _MAIN))
    if len(present) == 1:
        return present
    whole = [form for form in present if all(map(record.has, form))]
    fullest = max(present, key=lambda form: sum(map(record.has, form)))
    return [form for form in whole if form in _MAIN] or whole or [fullest]


@functools.lru_cache(256)
def _forms_among(names: frozenset[str]) -> list[Form]:
    return [form for form in FORMS if names.issuperset(form)]


def _preferences(record: Record, columns: Columns) -> ConfigError:
    names = list(filter(record.has, _PREFERENCES))
    better, worse = ([name for name in names if name.startswith(kind)] for kind in ("chosen", "rejected"))
    advice = columns.how_to_leave_out(worse)
    if better:
        prompt = next(filter(record.has, ("messages", "conversations", *QUESTIONS)), None)
        chosen = record.fields[better[0]]
        listed = not isinstance(chosen, dict) and holds_messages(chosen, answer=False)
        whole = not prompt or (listed and len(record.listed(better[0])) > 1)
        fields = f"messages: {better[0]}" if whole else f"prompt: {prompt}, completion: {better[0]}"
        advice = f"set data.fields to {{{fields}, metadata: [{', '.join(worse)}]}}"
    return record.error(
        f"this is a preference pair ({' and '.join(map(repr, names))}), which is for DPO (train.task dpo). "
        f"To train on the better answer alone, {advice}."
    )


def _options(record: Record) -> dict[str, Any]:
    given = record.parsed("chat_template_kwargs") if record.has("chat_template_kwargs") else {}
    if not isinstance(given, dict):
        raise record.error(f"'chat_template_kwargs' should be an object, and is {repr(given)[:40]}")
    texts = {name: record.text(name) for name in OPTIONS if record.has(name)}
    own = {name: {"true": True, "false": False}.get(text.lower(), text) for name, text in texts.items()}
    return own | {name: value for name, value in given.items() if value is not None}


def _read_form(record: Record, form: Form, columns: Columns, used: set[str]) -> list[Message]:
    """Adds to `used` the further fields that it reads."""

    def messages(field: str, before: int = 0) -> list[Message]:
        given = [record.fields[field]] if isinstance(record.fields[field], dict) else record.listed(field)
        return [read_message(record, number, each, columns) for number, each in enumerate(given, before + 1)]

    if len(form) == 1:
        return messages(form[0])
    *_, asked, answer = form
    if holds_messages(record.fields[asked], answer=False):
        before = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages(asked)]
    else:
        before = [*_history(record), said("user", _question(record, asked))]
        used.update(("history", "input", "context"))
    if answer == "answers":
        return [*before, said("assistant", _first_answer(record))]
    if holds_messages(record.fields[answer], answer=True):
        return before + messages(answer, len(before))
    return [*before, said("assistant", record.text(answer))]


def holds_messages(value: Any, *, answer: bool) -> bool:
    """Messages may be stored as JSON text. An answer that is a whole dialogue in JSON is just text."""
    if not isinstance(value, str):
        return isinstance(value, list) or (isinstance(value, dict) and bool(value.keys() & {"role", "from"}))
    found = _LISTED_MESSAGES.match(value)
    if not found or not value.rstrip().endswith("]") or not re.search("content|value|tool_calls", value):
        return False
    return found[1] in (
        ("assistant", "gpt") if answer else ("system", "developer", "user", "human", "assistant")
    )


def _history(record: Record) -> Iterator[Message]:
    for pair in record.listed("history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise record.error("'history' should be a list of [question, answer] pairs")
        yield said("user", text_in(record, "history", pair[0]))
        yield said("assistant", text_in(record, "history", pair[1]))


def _question(record: Record, field: str) -> str:
    asked = record.text(field)
    given, context = (record.text(name) if name != field else "" for name in ("input", "context"))
    # A ready-made prompt may have these in it already.
    parts = [asked, given if field == "instruction" or given not in asked else ""]
    if field == "question" and context:
        return f"Context: {context}\n\nQuestion: " + "\n\n".join(filter(None, parts))
    return "\n\n".join(filter(None, [*parts, context if context not in asked else ""]))


def _first_answer(record: Record) -> str:
    match record.parsed("answers") if record.has("answers") else []:
        case {"text": [first, *_]} | [{"text": first}, *_]:
            return text_in(record, "answers", first)
        case {"text": []} | []:
            return ""
    raise record.error("""'answers' should look like {"text": ["..."]} or [{"text": "..."}]""")
