"""What a Megatron job reads: its data and its initial weights."""

import re
from pathlib import Path
from typing import Any

from primus_core.data.records import format_of
from primus_core.loading.amd import models
from primus_core.loading.amd.module import AmdModule

_PATHS = ("train_data_path", "data_path", "data_paths")
_TUNING = "sft_* enable_packed_sequences packed_sequence use_packed_attention"
_NOT_HUGGING_FACE = (
    "GPT2BPETokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "TikTokenizer",
)


def judge(amd: AmdModule) -> None:
    tuning = amd.raw("stage") == "sft"
    if tuning:
        amd.set("stage", {"train.task": "sft"})
        _records(amd)
    else:
        amd.require("stage", "pretrain", "expected pretrain or sft")
        amd.idle(_TUNING, "only fine-tuning reads this")
        _corpus(amd)
    if amd.raw("tokenizer_type") in _NOT_HUGGING_FACE and not amd.on("mock_data"):
        amd.refuse("tokenizer_type", "only Hugging Face tokenizers are read. Name one in tokenizer_model")
    amd.idle("tokenizer_type", "the tokenizer's own files give its kind")
    _weights(amd, tuning)


def _corpus(amd: AmdModule) -> None:
    named = next((key for key in _PATHS if amd.raw(key)), None)
    mock = next((key for key in ("mock_data", "mock") if amd.on(key)), None)
    if amd.has_own_data() or (named and amd.typed(named) and not (mock and amd.typed(mock))):
        amd.idle("mock_data mock", "other data is named")
        mock = None
    if mock:
        amd.set(mock, {"data.mock": True}, status="applied")
        for key in (*_PATHS, "valid_data_path"):
            if amd.raw(key):
                amd.differs(key, {}, f"this is not read, because {mock} is on")
    elif named:
        amd.set(named, {"data.files": _blend(amd, named)})
        if amd.raw("valid_data_path"):
            amd.set("valid_data_path", {"data.eval_files": amd.words("valid_data_path")})
    elif not amd.has_own_data():
        amd.refuse_missing("train_data_path", "no corpus is downloaded for you. Name one, or set mock_data")
    amd.require(" ".join(_PATHS), "", f"{named} names the data already")
    amd.agree("mock_data mock valid_data_path")
    amd.copy("eod_mask_loss", "data.mask_eos")
    if shares := re.findall(r"\d+(?:\.\d+)?", str(amd.raw("split") or "")):
        train, *rest = map(float, shares)
        held = {"data.held_out": sum(rest) / (train + sum(rest)) if train else 1}
        if any(rest[1:]):
            amd.differs("split", held, "the test share is held out together with the validation share")
        else:
            amd.set("split", held)


def _blend(amd: AmdModule, key: str) -> list[Any]:
    """Megatron writes a blend as `weight prefix weight prefix`."""
    words = amd.words(key)
    if len(words) % 2 or not all(re.fullmatch(r"[\d.]+(e-?\d+)?", word) for word in words[::2]):
        return words
    return [{"path": path, "weight": weight} for weight, path in zip(words[::2], words[1::2], strict=True)]


def _records(amd: AmdModule) -> None:
    name = amd.read("sft_dataset_name", "text", "")
    if amd.has_own_data():
        amd.idle("sft_dataset_name", "other data is named")
    else:
        is_file = format_of(Path(name))
        amd.copy("sft_dataset_name", "data.files" if is_file else "data.dataset")
    if amd.raw("sft_conversation_format"):
        how = "a record's fields give its form, and the tokenizer's chat template words the prompt"
        amd.differs("sft_conversation_format", {}, how)
    for key in ("enable_packed_sequences", "packed_sequence"):
        amd.copy(key, "data.packing")
    packed = amd.on("enable_packed_sequences") or amd.on("packed_sequence")
    if packed and amd.read("use_packed_attention", "bool") is False:
        amd.differs("use_packed_attention", {}, "packed samples never see each other here")
    amd.agree("use_packed_attention sft_conversation_format")
    amd.idle("eod_mask_loss", "fine-tuning takes the loss on the assistant's turns")
    amd.require(
        f"mock_data mock valid_data_path {' '.join(_PATHS)}", "false", "fine-tuning reads sft_dataset_name"
    )


def _weights(amd: AmdModule, tuning: bool) -> None:
    """With a hub id the preset stays, so that the file can be checked with no network."""
    starts = ["pretrained_checkpoint", *(["load"] if amd.on("finetune") or tuning else []), "hf_path"]
    for each in starts if amd.typed("model") else ():
        if amd.raw(each) and not amd.typed(each):
            amd.differs(each, {}, "these weights are not read, because the command line names another model")
    named = [each for each in starts if amd.raw(each) and amd.pending(each)]
    key = next(iter(sorted(named, key=amd.typed, reverse=True)), None)
    if key and Path(amd.read(key, "text"), "config.json").is_file():
        amd.set(key, {"model.preset": None, "model.from": amd.raw(key)}, "its shape, weights and tokenizer")
    elif key == "hf_path" and amd.typed("model"):
        amd.set(key, amd.values_of("model") | {"model.from": amd.raw(key)}, status="applied")
    elif key == "hf_path":
        amd.copy(key, "model.from")
    elif key:
        problem = "only weights in Hugging Face's format are read. Name such a folder, or set this to null"
        amd.refuse(key, problem + (" to start from hf_path" if amd.raw("hf_path") else " and give hf_path"))
    elif tuning and not amd.typed("model.from") and amd.verdicts["model"].sets:
        models.take_published_weights(amd)
    amd.idle(" ".join(named), f"{key} names the weights")
    if amd.pending("load") and amd.raw("load"):
        amd.copy("load", "checkpoint.from")
        amd.require(
            "no_load_*", "false", "a run resumes with all its state. For the weights alone, export it"
        )
    amd.agree("load finetune hf_path pretrained_checkpoint")
