"""The sections of an experiment file that each belong to one `train.task`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from primus_core.settings.section import Conflict, NonNegative, Positive, Section


class Dpo(Section):
    """Under `train.task: dpo`: preference tuning on a prompt with a chosen and a rejected answer."""

    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """`sigmoid` is DPO itself. It and `ipo` compare with the initial weights, and the other two need no reference."""
    beta: Positive | None = None
    """The scale of the rewards. Under `orpo`, the weight of the odds ratio. Default: 0.1, and 2 under `simpo`."""
    gamma: NonNegative | None = None
    """The margin between the rewards that `simpo` aims for. Default: half of `beta`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.gamma is not None and self.loss != "simpo":
            raise Conflict("gamma applies only to `loss: simpo`", "gamma")
        return self

    @property
    def has_reference(self) -> bool:
        return self.loss in ("sigmoid", "ipo")

    def loss_options(self) -> dict[str, Any]:
        simpo = self.loss == "simpo"
        beta = self.beta or (2.0 if simpo else 0.1)
        return {
            "loss": self.loss,
            "beta": beta,
            "gamma": simpo * beta / 2 if self.gamma is None else self.gamma,
        }


class Kto(Section):
    """Under `train.task: kto`: preference tuning on single answers, each with a `label` of true or false."""

    beta: Positive = 0.1
    """The scale of the rewards. A higher one stays closer to the initial weights."""
    desirable_weight: Positive = 1.0
    """Multiplies the loss of a good answer. Raise it where those are few."""
    undesirable_weight: Positive = 1.0
    """The same for a bad answer."""

    def loss_options(self) -> dict[str, Any]:
        return self.model_dump()


class Distill(Section):
    """Under `train.task: distill`: learning a teacher's distribution over each next token."""

    teacher: str
    """A Hugging Face folder or id of a model with the same vocabulary."""
    teacher_precision: Literal["fp8"] | None = None
    """Hold and run the teacher's linear layers in FP8. Default: bf16, or fp32 if the run is."""
    data: Literal["conversations", "text"] = "conversations"
    """Whether the data is read as for `sft` or as for `pretrain`."""
    temperature: Positive = 1.0
    """Divides both models' logits. The KL divergence is multiplied by its square."""
    label_weight: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the loss that is the cross-entropy with the data's own tokens."""

    def loss_options(self) -> dict[str, Any]:
        return self.model_dump(include={"temperature", "label_weight"})
