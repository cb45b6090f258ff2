"""The shape of a model, in no engine's terms."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from primus_core.model.parts import DeltaNet, Experts, LatentAttention, Mamba, RopeScaling
from primus_core.settings.section import Conflict, Count, Listed, Positive, Section, Size

type Mixer = Literal["attention", "sliding", "chunked", "unrotated", "delta_net", "mamba"]


class Model(Section):
    """The network. `model: NAME` is short for `model.preset: NAME`."""

    preset: str | None = None
    """A name from `primus models`, or a preset file. `tiny` when neither this nor `from` is given."""
    from_: str | None = Field(None, alias="from")
    """A Hugging Face folder or id that gives the shape, the initial weights and the tokenizer. A `preset` beside
    it gives the shape with no download, and `train` checks that the two agree."""
    init: Literal["portable", "native"] = "native"
    """`portable` draws each tensor from the seed and its name, the same on every engine and layout.
    `native` is the engine's own initialiser, which is quicker for large models."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""
    num_layers: Size
    """Number of layers. Each is a mixer and then a feed-forward block, with an RMSNorm before both."""
    hidden_size: Size
    """Width of the residual stream."""
    ffn_hidden_size: Count
    """Inner width of the feed-forward block; 0 leaves the block out."""
    activation: Literal["swiglu", "geglu"] = "swiglu"
    """Of the feed-forward block. `geglu` gates with GELU's tanh approximation."""
    num_heads: Size
    """Number of query heads."""
    num_kv_heads: Size = 0
    """Number of key and value heads. Default: `num_heads`."""
    head_dim: Size = 0
    """Width of one head. Default: `hidden_size / num_heads`."""
    vocab_size: Size
    """Rows of the embedding. With `from`, it grows to hold the tokenizer's tokens. Rows that an engine adds as
    padding never enter the loss."""
    max_positions: Size = 4096
    """The longest context that an exported model declares."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer."""
    scale_embeddings: bool = False
    """Multiply the embedded tokens by `sqrt(hidden_size)`, rounded to the compute precision."""
    mixers: Annotated[tuple[Mixer, ...], Listed, Field(min_length=1)] = ("attention",)
    """What mixes the tokens, repeated over the layers. `sliding` and `chunked` are attention within `window`.
    `unrotated` is Llama 4's NoPE attention, which sharpens with each `window` of position."""
    window: Size | None = None
    """Tokens in a sliding window or a chunk."""
    qkv_bias: bool = False
    """Add a bias to the query, key and value projections."""
    output_bias: bool = False
    """Add a bias to attention's output projection."""
    qk_norm: bool = False
    """Apply RMSNorm to each query and key head."""
    qk_l2_norm: bool = False
    """Normalise each rotated query and key head, with no weights."""
    query_pre_attn_scalar: Size | None = None
    """Attention's logits are divided by its square root. Default: the width of a query head."""
    attention_gate: bool = False
    """Weigh attention's output by a sigmoid of the input."""
    attention_sinks: bool = False
    """Give each head a learnt logit that takes a share of the softmax."""
    norm_eps: Positive = 1e-5
    """Epsilon of every RMSNorm."""
    zero_centered_norms: bool = False
    """Zero-centered gamma: a norm multiplies by `1 + weight`."""
    post_norms: bool = False
    """Also apply an RMSNorm to the output of each mixer and feed-forward block, before the residual add."""
    rope_theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    sliding_rope_theta: Positive | None = None
    """Another base for the `sliding` layers, to which `rope_scaling` then does not apply."""
    rope_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of each head that is rotated."""
    rope_adjacent: bool = False
    """Rotate neighbouring channels together, as Llama 4 does, and not the two halves of a head."""
    rope_sections: tuple[Count, Count, Count] | None = None
    """Frequencies for each of three position axes, which take turns (Qwen3.5's mRoPE)."""
    rope_scaling: RopeScaling | None = None
    moe: Experts | None = None
    latent_attention: LatentAttention | None = None
    delta_net: DeltaNet | None = None
    mamba: Mamba | None = None

    @model_validator(mode="after")
    def _derive(self) -> Self:
        if not self.head_dim and self.hidden_size % self.num_heads:
            raise Conflict(
                f"hidden_size ({self.hidden_size}) must be a multiple of num_heads ({self.num_heads}), "
                "unless head_dim is given",
                *("hidden_size", "num_heads"),
            )
        derived = {
            "num_kv_heads": self.num_heads,
            "head_dim": self.hidden_size // self.num_heads,
            "delta_net": DeltaNet() if "delta_net" in self.mixers else None,
            "mamba": Mamba() if "mamba" in self.mixers else None,
        }
        self.__dict__.update({name: value for name, value in derived.items() if not getattr(self, name)})
        if self.query_pre_attn_scalar == self.head_dim and not self.latent_attention:
            self.__dict__["query_pre_attn_scalar"] = None  # so that one network has one description
        self._check_attention()
        self._check_mixers()
        return self

    def _check_attention(self) -> None:
        if self.num_heads % self.num_kv_heads:
            message = f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads ({self.num_kv_heads})"
            raise Conflict(message, "num_heads", "num_kv_heads")
        if self.rotary_dim % 2 or not self.rotary_dim:
            message = f"the rotated part of a head must have an even width, not {self.rotary_dim}"
            raise Conflict(message, "head_dim", "rope_fraction", "hidden_size", "num_heads")
        if self.rope_sections and 2 * sum(self.rope_sections) != self.rotary_dim:
            message = f"rope_sections must add up to the {self.rotary_dim // 2} rotary frequencies"
            raise Conflict(message, "rope_sections", "head_dim", "rope_fraction")
        if self.rope_fraction < 1 and self.rope_scaling and self.rope_scaling.type == "yarn":
            raise Conflict("yarn is supported only when the whole head is rotated", "rope_fraction")
        if self.qk_norm and self.qk_l2_norm:
            raise Conflict("qk_norm and qk_l2_norm exclude each other", "qk_l2_norm", "qk_norm")
        if self.latent_attention:
            plain = ("qkv_bias", "output_bias", "qk_norm", "qk_l2_norm", "attention_gate", "attention_sinks")
            others = ("query_pre_attn_scalar", "window", "rope_adjacent", "rope_sections")
            clashes = [name for name in (*plain, *others) if getattr(self, name)]
            clashes += ["rope_fraction"] * (self.rope_fraction < 1)
            if clashes:
                raise Conflict(f"{clashes[0]} does not apply to latent attention", *clashes)
            if self.num_kv_heads != self.num_heads:
                raise Conflict("MLA has a key for each head", "num_kv_heads", "num_heads")

    def _check_mixers(self) -> None:
        if bool({"sliding", "chunked", "unrotated"} & set(self.mixers)) != bool(self.window):
            raise Conflict("window goes with the mixers sliding, chunked and unrotated", "window", "mixers")
        if self.sliding_rope_theta and "sliding" not in self.mixers:
            raise Conflict(
                "no layer is sliding. Set sliding_rope_theta to null.", "sliding_rope_theta", "mixers"
            )
        if self.moe and self.activation != "swiglu":
            raise Conflict("a model with experts has only swiglu", "activation", "moe.experts")
        for name in ("delta_net", "mamba"):
            if getattr(self, name) and name not in self.mixers:
                raise Conflict(f"no layer uses {name}. Add it to mixers, or set it to null.", "mixers")
        if self.mamba and self.mamba.expand * self.hidden_size % (self.mamba.head_dim * self.mamba.groups):
            message = "Mamba's inner width must divide into its groups of heads"
            raise Conflict(message, "mamba.head_dim", "mamba.groups", "hidden_size")
        if self.moe and not self.expert_layers:
            raise Conflict("no layer is left to have experts", "moe.dense_layers", "moe.every", "num_layers")

    @property
    def name(self) -> str:
        source = self.from_ if not self.from_ or self.from_.startswith("/") else self.from_.partition("@")[0]
        return (source or self.preset or "model").rstrip("/").rpartition("/")[2].removesuffix(".yaml")

    @property
    def rotary_dim(self) -> int:
        latent = self.latent_attention
        return latent.rope_dim if latent else int(self.head_dim * self.rope_fraction)

    @property
    def attention_scale(self) -> float:
        """What attention's logits are multiplied by."""
        width = self.head_dim + (self.rotary_dim if self.latent_attention else 0)
        scale = 1 / math.sqrt(self.query_pre_attn_scalar or width)
        if (scaling := self.rope_scaling) and scaling.type == "yarn" and scaling.factor > 1:
            return scale * (1 + 0.1 * scaling.mscale * math.log(scaling.factor)) ** 2
        return scale

    def mixer(self, layer: int) -> Mixer:
        """Layers count from 0."""
        return self.mixers[layer % len(self.mixers)]

    def has_experts(self, layer: int) -> bool:
        return self.moe is not None and layer >= self.moe.dense_layers and (layer + 1) % self.moe.every == 0

    @property
    def expert_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if self.has_experts(layer)]

    def architecture(self) -> dict[str, Any]:
        """The fields that a checkpoint's tensors depend on."""
        free = ("preset", "from_", "init", "init_std", "max_positions")
        constants = ("norm_eps", "rope_theta", "rope_scaling")
        tuning = {"balance_loss": True, "bias_update_rate": True, "force_balance": True}
        parts = {"moe": tuning, "mamba": {"residual_in_fp32": True}}
        return self.model_dump(mode="json", exclude={**dict.fromkeys(free + constants, True), **parts})
