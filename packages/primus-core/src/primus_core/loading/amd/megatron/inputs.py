"""What a Megatron job reads: its data and its first weights."""

import re
from pathlib import Path
from typing import Any

from primus_core.data.records import format_of
from primus_core.loading.amd import models
from primus_core.loading.amd.job import Job

_PATHS = ("train_data_path", "data_path", "data_paths")
_TUNING = "sft_* enable_packed_sequences packed_sequence use_packed_attention"
_NOT_HUGGING_FACE = (
    "GPT2BPETokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "TikTokenizer",
)


def judge(job: Job) -> None:
    tuning = job.raw("stage") == "sft"
    if tuning:
        job.set("stage", {"train.task": "sft"})
        _records(job)
    else:
        job.require("stage", "pretrain", "expected pretrain or sft")
        job.idle(_TUNING, "only fine-tuning reads this")
        _corpus(job)
    if job.raw("tokenizer_type") in _NOT_HUGGING_FACE and not job.on("mock_data"):
        job.refuse("tokenizer_type", "only Hugging Face tokenizers are read. Name one in tokenizer_model")
    job.idle("tokenizer_type", "the tokenizer's own files give its kind")
    _weights(job, tuning)


def _corpus(job: Job) -> None:
    named = next((key for key in _PATHS if job.raw(key)), None)
    mock = next((key for key in ("mock_data", "mock") if job.on(key)), None)
    if job.has_own_data() or (named and job.typed(named) and not (mock and job.typed(mock))):
        job.idle("mock_data mock", "other data is named")
        mock = None
    if mock:
        job.set(mock, {"data.mock": True}, status="applied")
        for key in (*_PATHS, "valid_data_path"):
            if job.raw(key):
                job.differs(key, {}, f"this is not read, because {mock} is on")
    elif named:
        job.set(named, {"data.files": _blend(job, named)})
        if job.raw("valid_data_path"):
            job.set("valid_data_path", {"data.eval_files": job.words("valid_data_path")})
    elif not job.has_own_data():
        job.refuse_missing("train_data_path", "no corpus is downloaded for you. Name one, or set mock_data")
    job.require(" ".join(_PATHS), "", f"{named} names the data already")
    job.agree("mock_data mock valid_data_path")
    job.copy("eod_mask_loss", "data.mask_eos")
    if shares := re.findall(r"\d+(?:\.\d+)?", str(job.raw("split") or "")):
        train, *rest = map(float, shares)
        held = {"data.held_out": sum(rest) / (train + sum(rest)) if train else 1}
        if any(rest[1:]):
            job.differs("split", held, "the test share is held out together with the validation share")
        else:
            job.set("split", held)


def _blend(job: Job, key: str) -> list[Any]:
    """Megatron writes a blend as `weight prefix weight prefix`."""
    words = job.words(key)
    if len(words) % 2 or not all(re.fullmatch(r"[\d.]+(e-?\d+)?", word) for word in words[::2]):
        return words
    return [{"path": path, "weight": weight} for weight, path in zip(words[::2], words[1::2], strict=True)]


def _records(job: Job) -> None:
    name = job.read("sft_dataset_name", "text", "")
    if job.has_own_data():
        job.idle("sft_dataset_name", "other data is named")
    else:
        is_file = format_of(Path(name))
        job.copy("sft_dataset_name", "data.files" if is_file else "data.dataset")
    if job.raw("sft_conversation_format"):
        how = "a record's fields give its form, and the tokenizer's chat template words the prompt"
        job.differs("sft_conversation_format", {}, how)
    for key in ("enable_packed_sequences", "packed_sequence"):
        job.copy(key, "data.packing")
    packed = job.on("enable_packed_sequences") or job.on("packed_sequence")
    if packed and job.read("use_packed_attention", "bool") is False:
        job.differs("use_packed_attention", {}, "packed samples never see each other here")
    job.agree("use_packed_attention sft_conversation_format")
    job.idle("eod_mask_loss", "fine-tuning takes the loss on the assistant's turns")
    job.require(
        f"mock_data mock valid_data_path {' '.join(_PATHS)}", "false", "fine-tuning reads sft_dataset_name"
    )


def _weights(job: Job, tuning: bool) -> None:
    """With a hub id the preset stays, so that the file can be checked with no network."""
    starts = ["pretrained_checkpoint", *(["load"] if job.on("finetune") or tuning else []), "hf_path"]
    for each in starts if job.typed("model") else ():
        if job.raw(each) and not job.typed(each):
            job.differs(each, {}, "these weights are not read, because the command line names another model")
    named = [each for each in starts if job.raw(each) and job.pending(each)]
    key = next(iter(sorted(named, key=job.typed, reverse=True)), None)
    if key and Path(job.read(key, "text"), "config.json").is_file():
        job.set(key, {"model.preset": None, "model.from": job.raw(key)}, "its shape, weights and tokenizer")
    elif key == "hf_path" and job.typed("model"):
        job.set(key, job.values_of("model") | {"model.from": job.raw(key)}, status="applied")
    elif key == "hf_path":
        job.copy(key, "model.from")
    elif key:
        problem = "only weights in Hugging Face's format are read. Name such a folder, or set this to null"
        job.refuse(key, problem + (" to start from hf_path" if job.raw("hf_path") else " and give hf_path"))
    elif tuning and not job.typed("model.from") and job.verdicts["model"].sets:
        models.take_published_weights(job)
    job.idle(" ".join(named), f"{key} names the weights")
    if job.pending("load") and job.raw("load"):
        job.copy("load", "checkpoint.from")
        job.require(
            "no_load_*", "false", "a run resumes with all its state. For the weights alone, export it"
        )
    job.agree("load finetune hf_path pretrained_checkpoint")
