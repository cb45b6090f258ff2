"""Corpora in which a test can tell where each token came from."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from primus_core.data.indexed import write_tokens


def write_short_texts(name="short.jsonl", first=0):
    """Documents of 1 to 30 characters, so that a row of 16 tokens holds from a part of one to several."""
    text, lengths = topics["specialnames"][first:], np.random.default_rng(first).integers(1, 31, 400)
    pieces = (text[end - length : end] for end, length in zip(lengths.cumsum(), lengths, strict=True))
    Path(name).write_text("".join(json.dumps({"text": f"-{piece}"}) + "\n" for piece in pieces))


def write_counting(prefix, first, count):
    """Token files of one document, in which no token comes twice."""
    block = np.arange(first, first + count), np.array([count]), np.array([True])
    write_tokens(str(Path(prefix).absolute()), [block], 2**16)
