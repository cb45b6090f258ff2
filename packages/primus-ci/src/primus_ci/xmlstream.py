"""Streaming XML that refuses entities, so that no report can expand itself or read another file."""

import re
from collections.abc import Iterable, Iterator
from typing import NoReturn, Protocol
from xml.parsers import expat

from primus_ci.result import InputError

# XML forbids control characters, but test runners copy coloured output into their reports all the same.
_COLOUR = re.compile(r"(?:\x1b|&#27;|&#x1[bB];|#x1B)\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_CONTROL_REFERENCE = re.compile(r"&#(?:0*(?:[0-8]|1[124-9]|2\d|3[01])|x0*(?:[0-8bcefBCEF]|1[\da-fA-F]));")
_OVERLAP = 64  # longer than any of those
_ENDS_EARLY = {
    expat.errors.codes[message]
    for message in (
        expat.errors.XML_ERROR_NO_ELEMENTS,
        expat.errors.XML_ERROR_UNCLOSED_TOKEN,
        expat.errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
    )
}


class Handler(Protocol):
    def start(self, tag: str, attributes: dict[str, str], /) -> None: ...
    def end(self, tag: str, /) -> None: ...
    def text(self, data: str, /) -> None: ...


def parse(pieces: Iterable[str], handler: Handler) -> None:
    """Tags may carry a namespace prefix; see `local`."""
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = handler.start
    parser.EndElementHandler = handler.end
    parser.CharacterDataHandler = handler.text

    def refuse(name: str, *_: object) -> NoReturn:
        raise InputError(f"line {parser.CurrentLineNumber}: XML entities are refused, and {name!r} is one")

    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse
    try:
        for index, piece in enumerate(_uncoloured(pieces)):
            if not index and not piece.startswith("<"):
                raise InputError(f"this is not XML: it starts with {piece[:30]!r}")
            parser.Parse(_CONTROL_REFERENCE.sub("", _CONTROL.sub("", piece)), False)
        parser.Parse("", True)
    except expat.ExpatError as error:
        problem = "the XML is cut short" if error.code in _ENDS_EARLY else "the XML is broken"
        raise InputError(f"{problem}: {error}") from error


def _uncoloured(pieces: Iterable[str]) -> Iterator[str]:
    """The same text without colour codes, cut so that no character reference is split."""
    text = ""
    for piece in pieces:
        if len(text) > 2 * _OVERLAP:
            cut = len(text) - _OVERLAP
            cut = reference if (reference := text.rfind("&", cut - _OVERLAP, cut)) >= 0 else cut
            yield text[:cut]
            text = text[cut:]
        text = _COLOUR.sub("", text + piece) if "[" in piece or "[" in text else text + piece
    yield text


def local(tag: str) -> str:
    return tag.rpartition(":")[2]
