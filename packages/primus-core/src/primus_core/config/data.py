"""The `data` section of an experiment file."""

from typing import Annotated, Self

from pydantic import model_validator

from primus_core.config.section import Conflict, Fraction, Listed, Positive, Section, Size


class WeightedFiles(Section):
    path: str
    weight: Positive


class Data(Section):
    """What to train on. With neither `files` nor `mock`, half a megabyte of Python's own documentation."""

    files: Annotated[tuple[str | WeightedFiles, ...], Listed] = ()
    """Text, JSONL, JSON, CSV, Parquet or Megatron `.bin`/`.idx` files, as paths or globs.
    Write each entry as `{path, weight}` to blend them in those proportions."""
    dataset: str | None = None
    """A Hugging Face dataset's id or folder, in place of `files`."""
    subset: str | None = None
    """The configuration of `dataset`. Default: its only or default one."""
    split: str = "train"
    """The split of `dataset` to train on."""
    eval_files: Annotated[tuple[str, ...], Listed] = ()
    """Files to evaluate on, in place of a held-out share of `files`."""
    held_out: Fraction = 0.01
    """The share at the end of each entry of `files` that is kept for evaluation."""
    mock: bool = False
    """Train on random tokens, to measure speed."""
    tokenizer: str = "bytes"
    """`bytes`, or a Hugging Face folder or id. A preset or `model.from` sets it for your files."""
    text_field: str = "text"
    """The field or column that holds the text to pretrain on."""
    seq_length: Size = 2048
    """Tokens in a row."""
    packing: bool = True
    """Under `train.task: sft`, fill each row with several samples that do not see each other."""
    mask_eos: bool = False
    """Leave out of the loss the guess that follows each end-of-text token."""
    cache: str | None = None
    """Folder for tokenized files. Default: `$PRIMUS_CACHE/tokens`, or `~/.cache/primus/tokens`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mock and (self.files or self.eval_files):
            raise Conflict("mock data and files exclude each other", "mock", "files", "eval_files")
        if self.dataset and (self.files or self.mock):
            raise Conflict("a dataset takes the place of data.files and data.mock", "dataset")
        if not self.dataset and (self.subset or self.split != "train"):
            raise Conflict("this applies only with data.dataset", "subset" if self.subset else "split")
        if len({isinstance(entry, str) for entry in self.files}) > 1:
            raise Conflict("give a weight to every entry or to none", "files")
        return self

    @property
    def weighted(self) -> bool:
        return any(not isinstance(entry, str) for entry in self.files)

    def check_task(self, task: str) -> None:
        for name in ("text_field", "mask_eos") if task == "sft" else ("packing",):
            if getattr(self, name) != Data.model_fields[name].default:
                raise Conflict(f"this does not apply to train.task {task}", f"data.{name}")
