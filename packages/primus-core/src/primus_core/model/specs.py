"""A model as a list of layers. Whatever depends on the architecture is worked out from these.

A spec's fields are the arguments of the class of the same name in `primus_kernels.layers`.
"""

from dataclasses import dataclass, fields
from typing import Any, Literal

from primus_core.model.description import Model
from primus_core.model.rotary import rotary_frequencies


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """One for each pair of rotated channels, which may be fewer than a head has."""
    adjacent: bool = False
    sections: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None
    """None is NoPE."""
    window: int | None = None
    chunk: int | None = None
    temperature_span: int | None = None
    """Llama 4's queries sharpen with each so many positions."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["rms", "l2"] | None = None
    gate: bool = False
    sinks: bool = False


@dataclass(frozen=True)
class MLA:
    heads: int
    nope_dim: int
    value_dim: int
    q_rank: int | None
    kv_rank: int
    scale: float
    rotary: Rotary


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


@dataclass(frozen=True)
class Mamba:
    heads: int
    head_dim: int
    state_dim: int
    groups: int
    conv_width: int


@dataclass(frozen=True)
class MLP:
    width: int


@dataclass(frozen=True)
class Router:
    experts: int
    top_k: int
    score: Literal["softmax", "sigmoid"]
    normalize: bool
    scale: float
    groups: int
    top_groups: int
    expert_bias: bool
    bias_update_rate: float
    balance_loss: float
    force_balance: bool
    linear_bias: bool


@dataclass(frozen=True)
class MoE:
    router: Router
    width: int
    shared_expert: MLP | None = None
    shared_gate: bool = False
    weigh_inputs: bool = False
    linear_bias: bool = False
    swiglu_limit: float | None = None


@dataclass(frozen=True)
class Layer:
    mixer: Attention | MLA | DeltaNet | Mamba
    feed_forward: MLP | MoE | None
    residual_in_fp32: bool = False


def layer_specs(model: Model) -> tuple[Layer, ...]:
    rotary = Rotary(tuple(rotary_frequencies(model).tolist()), model.rope_adjacent, model.rope_sections)
    fp32 = bool(model.mamba and model.mamba.residual_in_fp32)
    return tuple(
        Layer(_mixer(model, model.mixer(layer), rotary), _feed_forward(model, layer), fp32)
        for layer in range(model.num_layers)
    )


def _mixer(model: Model, kind: str, rotary: Rotary) -> Attention | MLA | DeltaNet | Mamba:
    if kind == "delta_net":
        return _like(DeltaNet, model.delta_net)
    if kind == "mamba" and (mamba := model.mamba):
        return _like(Mamba, mamba, heads=mamba.expand * model.hidden_size // mamba.head_dim)
    shared = {"heads": model.num_heads, "scale": model.attention_scale}
    if model.latent_attention:
        return _like(MLA, model.latent_attention, nope_dim=model.head_dim, rotary=rotary, **shared)
    nope = kind == "unrotated"
    return _like(
        Attention,
        model,
        kv_heads=model.num_kv_heads,
        rotary=None if nope else rotary,
        window=model.window if kind == "sliding" else None,
        chunk=model.window if kind == "chunked" else None,
        temperature_span=model.window if nope else None,
        qk_norm="rms" if model.qk_norm else "l2" if model.qk_l2_norm and not nope else None,
        gate=model.attention_gate,
        sinks=model.attention_sinks,
        **shared,
    )


def _feed_forward(model: Model, layer: int) -> MLP | MoE | None:
    if (moe := model.moe) and model.has_experts(layer):
        shared = MLP(moe.shared_ffn_hidden_size) if moe.shared_ffn_hidden_size else None
        return _like(MoE, moe, router=_like(Router, moe), width=moe.ffn_hidden_size, shared_expert=shared)
    return MLP(model.ffn_hidden_size) if model.ffn_hidden_size else None


def _like[T](spec: type[T], section: object, **given: Any) -> T:
    """A spec whose other fields are the keys of the same name."""
    names = (each.name for each in fields(spec) if each.name not in given)  # type: ignore[arg-type]
    return spec(**given, **{name: getattr(section, name) for name in names})
