"""Where MaxText's blocks go by a model's name, or have other constants than transformers' have."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from maxtext.common.common_types import AttentionType
from maxtext.layers.normalizations import GlobalRMSNorm

from primus_core.backend import layer_specs
from primus_maxtext.patches.hooks import Function
from primus_maxtext.train.observer import OBSERVER


def attention(original: Function) -> Function:
    def build(**options: Any) -> Any:
        specs: Any = [layer.mixer for layer in layer_specs(OBSERVER.get().run.experiment.model)]
        sliding = options.get("attention_type") == AttentionType.LOCAL_SLIDING
        spec = next((each for each in specs if bool(each.window) == sliding), specs[0])
        options |= {
            "attention_type": AttentionType.LOCAL_SLIDING if spec.window else AttentionType.GLOBAL,
            "sliding_window_size": spec.window,
            "query_pre_attn_scalar": spec.scale,
            "attn_logits_soft_cap": spec.softcap,
            "use_qk_norm": spec.qk_norm is not None,
        }
        built = original(**options)
        built.rotary_embedding = _Rotary(spec.rotary.frequencies)
        if spec.qk_norm == "across_heads":
            config = options["config"]
            shared = {
                "epsilon": config.normalization_layer_epsilon,
                "kernel_axes": ("norm",),
                "dtype": config.dtype,
            }
            built.query_norm, built.key_norm = (
                GlobalRMSNorm(heads * spec.head_dim, **shared, rngs=options["rngs"])
                for heads in (spec.heads, spec.kv_heads)
            )
        return built

    return build


def no_scale(original: Function) -> Function:
    """`attention` sets it."""
    return lambda config: None


def latent_epsilon(original: Function) -> Function:
    return lambda *args, **options: original(*args, **options, lora_norm_epsilon=1e-6)


class _Rotary(nnx.Module):
    def __init__(self, frequencies: tuple[float, ...]) -> None:
        self.frequencies = frequencies

    def __call__(self, heads: jax.Array, positions: jax.Array) -> jax.Array:
        angles = positions[:, :, None, None] * jnp.asarray(self.frequencies, jnp.float32)
        (first, second), cos, sin = jnp.split(heads, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
            heads.dtype
        )


def scaled_embedding(original: Function) -> Function:
    def embed(*args: Any, **options: Any) -> Any:
        embedded = original(*args, **options)
        scale = layer_specs(OBSERVER.get().run.experiment.model)[0].input_scale
        return embedded * jnp.asarray(scale, embedded.dtype)

    return embed


def constant_scalar(original: Function) -> Function:
    return lambda layer, *args, **options: original(_WithConstantScalar(layer), *args, **options)


class _WithConstantScalar:
    """Stands in for a layer during its call, because a change to its parameter would be saved."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.layer_scalar = SimpleNamespace(value=jax.lax.stop_gradient(layer.layer_scalar.get_value()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
