"""The `eval` section of an experiment file."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from primus_core.config.data import Data, FilesEntry
from primus_core.errors import suggest
from primus_core.settings.section import Conflict, Count, Listed, Section

_Files = Annotated[tuple[str | FilesEntry, ...], Listed]


def _without_nulls(sets: Any) -> Any:
    """`null` takes back a set that a weaker layer named."""
    return (
        {name: each for name, each in sets.items() if each is not None}
        if isinstance(sets, dict)
        else sets or {}
    )


def _keys_of(key: str) -> tuple[str, str]:
    """A set of one entry that is written as a section has its keys one level down."""
    return key, f"{key}.path"


class Eval(Section):
    """Loss on held-out data. Each evaluation reads the same rows. One follows the last step, and one precedes the
    first where the weights come from `model.from` or `checkpoint.from`."""

    every: Count = 0
    """Steps between evaluations; 0 evaluates only at the end."""
    steps: Count = 4
    """The most global batches that an evaluation reads, of the held-out data and of each set; 0 turns it off."""
    sets: Annotated[dict[str, _Files], BeforeValidator(_without_nulls)] = Field(default_factory=dict)
    """Further data to evaluate on, by name, each given as `data.eval_files` is and reported as `NAME/loss`."""
    metric: str = "loss"
    """What `patience` and `checkpoint.keep_best` judge by: any figure of an evaluation, such as `code/loss`."""
    greater_is_better: bool | None = None
    """Default: unless the name of `metric` ends in `loss`."""
    patience: Count = 0
    """Save and stop after this many evaluations in a row that do not beat the best one; 0 never stops."""
    only: bool = False
    """Evaluate the initial weights or `checkpoint.from`, and train nothing. `primus eval` sets it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, files in self.sets.items():
            if not re.fullmatch(r"\w+", name) or not files:
                raise Conflict(
                    "a set has files, and a name of letters, digits and underscores", f"sets.{name}"
                )
            try:
                Data(eval_files=files)
            except ValidationError as error:
                raise Conflict(str(error.errors()[0]["ctx"]["error"]), *_keys_of(f"sets.{name}")) from None
        if (name := self.metric.rpartition("/")[0]) and name not in self.sets:
            raise Conflict(f"eval.sets has no {name!r}.{suggest(name, self.sets)}", "metric")
        return self

    def entries(self, name: str) -> list[FilesEntry]:
        return Data(eval_files=self.sets[name]).entries("eval_files")

    def check_unset(self, names: tuple[str, ...], task: str) -> None:
        for name, files in self.sets.items():
            try:
                Data(eval_files=files).check_unset(names, task)
            except Conflict as error:
                raise Conflict(str(error), *_keys_of(f"eval.sets.{name}")) from None

    @property
    def maximized(self) -> bool:
        return not self.metric.endswith("loss") if self.greater_is_better is None else self.greater_is_better

    def is_due(self, step: int) -> bool:
        return self.steps > 0 and self.every > 0 and step % self.every == 0
