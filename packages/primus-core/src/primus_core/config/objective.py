"""The objectives that `train.task` names: what each reads from the data, and which loss it trains with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Objective:
    conversations: bool = True
    """Each record is a conversation that stays whole. Otherwise documents are joined and cut into rows."""
    split: Callable[[dict[str, Any]], list[dict[str, Any]]] = lambda fields: [fields]
    """From a record's fields to those of its `group_size` conversations. A `ValueError` refuses the record."""
    group_size: int = 1
    """Samples that stay side by side in one row, as a preference pair does. Each has an equal share of it."""
    per_token: tuple[str, ...] = ()
    """Fields with a number for each of `input_ids`, which reach the loss as arrays of the batch."""
    per_sample: tuple[str, ...] = ()
    """The same for fields with one number."""
    mean_over: Literal["tokens", "groups"] = "tokens"
    """What the loss sum is divided by. The routers weigh their balance loss by it, before the loss is known."""
    loss: str = "cross_entropy"
    """A function of `primus_kernels.layers.objectives`, or another as `module:function`."""
    optimizer: Mapping[str, float] = field(default_factory=lambda: {"lr": 1e-5, "weight_decay": 0})
    """Defaults in place of the schema's, which suit pretraining."""
    lora_lr: float | None = None
    """The default rate with LoRA, where the schema's is too high."""
    reference: bool = False
    """Whether `per_sample` also has each sample's `reference`, its log-probability under the initial weights, and
    its `row` in the micro-batch."""
    preferences: Literal["pairs", "labels"] | None = None
    """Records are read as for DPO or as for KTO, in the place of `split`. Either gives groups of two."""

    def __post_init__(self) -> None:
        if not self.conversations and (
            self.group_size > 1 or self.per_token or self.per_sample or self.reference
        ):
            raise ValueError("only an objective that reads conversations can have groups or further arrays")

    @property
    def reads_only_trained(self) -> bool:
        """Whether the loss is known to need no hidden state of a token outside the loss mask."""
        return ":" not in self.loss or self.loss.startswith("primus_kernels.")


SFT = Objective()
_ON_PREFERENCES = Objective(
    group_size=2, mean_over="groups", reference=True, optimizer={"lr": 1e-6, "weight_decay": 0}, lora_lr=1e-5
)
_OURS = {
    "pretrain": Objective(conversations=False, optimizer={}),
    "sft": SFT,
    "dpo": replace(_ON_PREFERENCES, preferences="pairs", loss="primus_kernels.layers.preferences:dpo"),
    "kto": replace(
        _ON_PREFERENCES,
        preferences="labels",
        per_sample=("label",),
        loss="primus_kernels.layers.preferences:kto",
    ),
    "distill": Objective(loss="primus_kernels.layers.frozen:distill"),
}


@cache
def objectives() -> dict[str, Objective]:
    return {point.name: point.load() for point in metadata.entry_points(group="primus.objectives")} | _OURS
