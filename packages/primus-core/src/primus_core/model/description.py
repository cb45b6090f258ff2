"""The shape of a model, in no engine's terms."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from primus_core.config.section import Conflict, Positive, Section, Size


class RopeScaling(Section):
    """Stretches the rotary frequencies for contexts longer than the model first trained on."""

    type: Literal["linear", "llama3"] = "llama3"
    """`linear` divides every frequency by `factor`; `llama3` divides only the low ones."""
    factor: Positive = 8.0
    """How many times longer the context becomes."""
    original_positions: Size = 8192
    """The context length before scaling."""
    low_freq_factor: Positive = 1.0
    """`llama3`: waves that turn fewer times than this over the original context are fully stretched."""
    high_freq_factor: Positive = 4.0
    """`llama3`: waves that turn more times than this are left alone."""


class Model(Section):
    """The network. `model: NAME` is short for `model.preset: NAME`."""

    preset: str | None = None
    """A name from `primus models`, or a preset file. `tiny` when neither this nor `from` is given."""
    from_: str | None = Field(None, alias="from")
    """A Hugging Face folder or id that gives the shape, the first weights and the tokenizer."""
    init: Literal["portable", "native"] = "native"
    """`portable` draws each tensor from the seed and its name, the same on every engine and layout.
    `native` is the engine's own initialiser, which is quicker for large models."""
    init_std: Positive = 0.02
    """Standard deviation of the first weights."""
    num_layers: Size
    """Number of layers."""
    hidden_size: Size
    """Width of the residual stream."""
    ffn_hidden_size: Size
    """Inner width of the gated feed-forward block."""
    num_heads: Size
    """Number of query heads."""
    num_kv_heads: Size = 0
    """Number of key and value heads. Default: `num_heads`."""
    head_dim: Size = 0
    """Width of one head. Default: `hidden_size / num_heads`."""
    vocab_size: Size
    """Rows of the embedding. Rows that an engine adds as padding never enter the loss."""
    max_positions: Size = 4096
    """The longest context that an exported model declares."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer."""
    qkv_bias: bool = False
    """Add a bias to the query, key and value projections."""
    qk_norm: bool = False
    """Apply RMSNorm to each query and key head."""
    norm_eps: Positive = 1e-5
    """Epsilon of every RMSNorm."""
    rope_theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None

    @model_validator(mode="after")
    def _derive(self) -> Self:
        if not self.num_kv_heads:
            self.__dict__["num_kv_heads"] = self.num_heads
        if not self.head_dim:
            if self.hidden_size % self.num_heads:
                raise Conflict(
                    f"hidden_size ({self.hidden_size}) must be a multiple of num_heads ({self.num_heads}), "
                    "unless head_dim is given",
                    *("hidden_size", "num_heads"),
                )
            self.__dict__["head_dim"] = self.hidden_size // self.num_heads
        if self.num_heads % self.num_kv_heads:
            raise Conflict(
                f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads ({self.num_kv_heads})",
                *("num_heads", "num_kv_heads"),
            )
        if self.head_dim % 2:
            message = f"rotary positions need an even head_dim, not {self.head_dim}"
            raise Conflict(message, "head_dim", "hidden_size", "num_heads")
        return self

    @property
    def name(self) -> str:
        return (self.from_ or self.preset or "model").rstrip("/").rpartition("/")[2].removesuffix(".yaml")

    def architecture(self) -> dict[str, Any]:
        """The fields that decide which tensors a checkpoint holds."""
        free = {"preset", "from_", "init", "init_std", "max_positions"}
        tunable = {"norm_eps", "rope_theta", "rope_scaling"}
        return self.model_dump(mode="json", exclude=free | tunable)
