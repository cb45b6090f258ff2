"""Records that hold tokens in place of text."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from primus_core.data.batch import Sample
from primus_core.data.records import Record

_IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_FIELDS = ("input_ids", "labels", "position_ids", "attention_mask", *_MASKS)


def pretokenized(record: Record, vocab_size: int, per_token: tuple[str, ...], *, three_axes: bool) -> Sample:
    """`input_ids` with transformers' unshifted `labels` or a mask, and perhaps `position_ids`."""
    if not any(map(record.has, ("labels", *_MASKS))):
        raise record.error(
            f"'input_ids' needs 'labels' beside it: the same ids, or {_IGNORED} where not trained"
        )
    tokens, trained, real = _marked(record, vocab_size)
    positions = _integers(record, "position_ids")
    arrays = {name: numbers(record, name, tokens.shape) for name in per_token}
    if not record.has("position_ids") or np.array_equal(positions, np.arange(len(tokens))):
        return Sample(tokens, trained, None, arrays).select(real)
    if not three_axes:
        raise record.error(
            "'position_ids' can differ from 0, 1, 2... only for a model with model.rope_sections"
        )
    if positions.shape != (3, len(tokens)) or ((positions < 0) | (positions >= 2**31)).any():
        raise record.error(f"'position_ids' should be three lists of {len(tokens)} positions, none below 0")
    return Sample(tokens, trained, positions, arrays).select(real)


def numbers(record: Record, field: str, shape: tuple[int, ...] = ()) -> NDArray[np.float32]:
    """One of the objective's further fields."""
    with suppress(KeyError, TypeError, ValueError), np.errstate(over="ignore"):
        values = np.array(record.parsed(field), np.float32)
        if values.shape == shape and np.isfinite(values).all():
            return values.reshape(-1)
    wanted = f"a number for each of the {shape[0]} 'input_ids'" if shape else "a number"
    raise record.error(f"{field!r} should be {wanted}, and is {repr(record.fields.get(field))[:40]}")


def document_tokens(record: Record, vocab_size: int) -> NDArray[np.int64]:
    tokens, trained, real = _marked(record, vocab_size)
    if not trained[real][1:].all():
        raise record.error(
            "this record leaves tokens out of the loss, and pretraining trains all. Set train.task to sft."
        )
    return tokens[real]


def _marked(
    record: Record, vocab_size: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.bool_]]:
    """The tokens, which of them are trained, and which are not padding."""
    tokens = _integers(record, "input_ids")
    marks = {
        name: _integers(record, name) for name in ("labels", "attention_mask", *_MASKS) if record.has(name)
    }
    if uneven := [name for name, each in marks.items() if each.shape != tokens.shape]:
        raise record.error(f"'input_ids' and {uneven[0]!r} should be flat lists of one length")
    if tokens.ndim != 1:
        raise record.error("'input_ids' should be a flat list")
    if (bad := tokens[(tokens < 0) | (tokens >= vocab_size)]).size:
        raise record.error(f"'input_ids' holds {bad[0]}, and model.vocab_size is {vocab_size}")
    labels = marks.pop("labels", tokens)
    if ((labels != tokens) & (labels != _IGNORED)).any():
        raise record.error(f"each label should be its own token's id or {_IGNORED}. Do not shift them.")
    real, trained = marks.pop("attention_mask", np.ones_like(tokens)) != 0, labels != _IGNORED
    for mask in marks.values():
        trained &= mask != 0
    return tokens, trained, real


def _integers(record: Record, field: str) -> NDArray[np.int64]:
    try:
        values = np.array(record.listed(field))
    except ValueError:
        raise record.error(f"{field!r} holds lists of different lengths") from None
    if values.size and values.dtype.kind not in "ib":
        raise record.error(f"{field!r} should hold whole numbers")
    return values.astype(np.int64)
