"""What a Megatron job reads: its data and its initial weights."""

import re
from pathlib import Path
from typing import Any

from primus_core.data.records import format_of
from primus_core.files import is_url
from primus_core.loading.amd import models
from primus_core.loading.amd.module import AmdModule

_PATHS = ("train_data_path", "data_path", "data_paths")
_TUNING = "sft_* *dataset_name enable_packed_sequences packed_sequence use_packed_attention *lb_mini*"
_DATASETS = ("dataset_name", "dataset.dataset_name", "sft_dataset_name")
_MOCK = ("mock_data", "mock", "dataset.mock")
_MASKING = ("reset_attention_mask", "reset_position_ids")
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
    amd.require("dataset", "", "expected null, or a section with dataset_name or mock")
    amd.idle("use_fla_data", "this needs fla_cache_dir")
    if amd.raw("tokenizer_type") in _NOT_HUGGING_FACE and not amd.on("mock_data"):
        amd.refuse("tokenizer_type", "only Hugging Face tokenizers are read. Name one in tokenizer_model")
    amd.idle("tokenizer_type", "the tokenizer's own files give its kind")
    _weights(amd, tuning)


def _corpus(amd: AmdModule) -> None:
    named = next((key for key in _PATHS if amd.raw(key)), None)
    mock = next((key for key in _MOCK if amd.on(key)), None)
    if amd.has_own_data() or (named and amd.typed(named) and not (mock and amd.typed(mock))):
        amd.idle(" ".join(_MOCK), "other data is named")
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
    amd.agree(" ".join([*_MOCK, "valid_data_path"]))
    _document_masking(amd, mock=bool(mock))
    amd.copy("eod_mask_loss", "data.mask_eos")
    if shares := re.findall(r"\d+(?:\.\d+)?", str(amd.raw("split") or "")):
        train, *rest = map(float, shares)
        held = {"data.held_out": sum(rest) / (train + sum(rest)) if train else 1}
        if any(rest[1:]):
            amd.differs("split", held, "the test share is held out together with the validation share")
        else:
            amd.set("split", held)


def _document_masking(amd: AmdModule, *, mock: bool) -> None:
    asked = [key for key in _MASKING if amd.on(key)]
    if asked and mock:
        amd.differs(asked[0], {}, "mock data has no documents to keep apart")
    elif len(asked) == 2:
        amd.set(asked[0], {"data.document_masking": True})
    elif asked:
        amd.refuse(
            asked[0], f"documents are masked and their positions reset together. Set {' and '.join(_MASKING)}"
        )
    amd.agree(" ".join(_MASKING))


def _blend(amd: AmdModule, key: str) -> list[Any]:
    """Megatron writes a blend as `weight prefix weight prefix`."""
    words = amd.words(key)
    if len(words) % 2 or not all(re.fullmatch(r"[\d.]+(e-?\d+)?", word) for word in words[::2]):
        return words
    return [{"path": path, "weight": weight} for weight, path in zip(words[::2], words[1::2], strict=True)]


def _records(amd: AmdModule) -> None:
    given = sorted((key for key in _DATASETS if amd.raw(key)), key=amd.typed, reverse=True)
    if given and not amd.has_own_data():
        name = amd.read(given[0], "text")
        amd.copy(given[0], "data.files" if format_of(Path(name)) or is_url(name) else "data.dataset")
        amd.copy("sft_dataset_split", "data.split")
    amd.idle(" ".join([*_DATASETS, "sft_dataset_split"]), "other data is named")
    if amd.raw("sft_conversation_format"):
        how = "a record's fields give its form, and the tokenizer's chat template words the prompt"
        amd.differs("sft_conversation_format", {}, how)
    if amd.on("enable_odc_lb_mini"):
        how = (
            "global_batch_size counts samples, as there, but each takes a padded row. Packing would be faster"
        )
        amd.differs("enable_odc_lb_mini", {"data.packing": False}, how)
        amd.idle("enable_packed_sequences packed_sequence", "enable_odc_lb_mini forms the batches")
    amd.agree("enable_odc_lb_mini")
    amd.idle("lb_mini_*", "this shares a batch's samples among the ranks, and here each takes as many")
    for key in amd.pending("enable_packed_sequences packed_sequence"):
        amd.copy(key, "data.packing")
    packed = amd.on("enable_packed_sequences") or amd.on("packed_sequence")
    if packed and amd.read("use_packed_attention", "bool") is False:
        amd.differs("use_packed_attention", {}, "packed samples never see each other here")
    amd.agree("use_packed_attention sft_conversation_format")
    amd.idle("eod_mask_loss", "fine-tuning takes the loss on the assistant's turns")
    amd.idle(" ".join(_MASKING), "samples never see each other, and each has its own positions")
    amd.require(" ".join([*_MOCK, "valid_data_path", *_PATHS]), "false", "fine-tuning reads sft_dataset_name")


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
        missing = amd.verdicts.get("hf_path")
        if missing and missing.status == "refused" and amd.raw("framework") == "megatron_bridge":
            amd.differs(
                "hf_path",
                {},
                "no weights are named, so fine-tuning starts from random ones, as it does there",
            )
    amd.idle(" ".join(named), f"{key} names the weights")
    if amd.pending("load") and amd.raw("load"):
        amd.copy("load", "checkpoint.from")
        amd.require(
            "no_load_*", "false", "a run resumes with all its state. For the weights alone, export it"
        )
    amd.agree("load finetune hf_path pretrained_checkpoint")
