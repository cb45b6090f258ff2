"""The `lora` section of an experiment file."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from primus_core.model.description import Model
from primus_core.model.lora import adapter_shapes
from primus_core.model.specs import Shapes
from primus_core.settings.section import Count, Fraction, Listed, Positive, Section, Size

type LoraTarget = Literal[
    "attention", "mlp", "experts", "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
]


class Lora(Section):
    """Train low-rank adapters, and freeze the model. Setting any of these keys turns it on."""

    from_: str | None = Field(None, alias="from")
    """A PEFT adapter of `model.from` to go on training. Naming an adapter or a LoRA run in `model.from` sets both."""
    rank: Size = 16
    """The inner width of each adapter."""
    alpha: Positive | None = None
    """An adapter's output is multiplied by `alpha / rank`. Default: twice the rank."""
    dropout: Fraction = 0.0
    """The share of an adapter's inputs that is dropped in training."""
    targets: Annotated[tuple[LoraTarget, ...], Listed] = ()
    """The linear layers that get an adapter, by kind or by name. Default: all.
    Only `experts` selects the routed experts."""
    tokens: (
        Annotated[tuple[Count, ...], Listed, AfterValidator(lambda ids: tuple(sorted(set(ids))))] | None
    ) = None
    """The ids of tokens whose rows in the embedding and the output layer train too. Default: added tokens, and
    the special tokens in the data that the model never learnt. `[]` is none."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0

    def shapes(self, model: Model) -> Shapes:
        return adapter_shapes(model, self.rank, self.targets, self.tokens or ())
