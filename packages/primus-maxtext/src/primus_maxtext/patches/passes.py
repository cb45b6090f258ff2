"""Where MaxText would pass over the weights or the logits more often than it must."""

from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from primus_maxtext.patches.hooks import Function

# The weights that MaxText rounds before every use. A router's is left alone, since its matmul may be fp32.
_ROUNDED = ("kernel", "wi_0", "wi_1", "wo")


def round_once(original: Function) -> Function:
    def accumulate(loss: Function, config: Any, model: nnx.Module, *rest: Any) -> Any:
        rounded = {
            path: weight.get_value().astype(config.dtype)
            for path, weight in nnx.to_flat_state(nnx.state(model, nnx.Param))
            if path[-1] in _ROUNDED and "gate" not in path
        }

        def swap(path: Any, weight: Any) -> Any:
            return (
                weight.replace(_in_place_of(weight.get_value(), rounded[path])) if path in rounded else weight
            )

        @wraps(loss)  # Flax reads its signature
        def loss_on_rounded(model: nnx.Module, *args: Any, **options: Any) -> Any:
            graph, weights, *others = nnx.split(model, nnx.Param, ...)
            return loss(nnx.merge(graph, nnx.map_state(swap, weights), *others), *args, **options)

        return original(loss_on_rounded, config, model, *rest)

    return accumulate


@jax.custom_jvp
def _in_place_of(weight: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`, whose gradient goes to the fp32 `weight`."""
    return rounded


@_in_place_of.defjvp
def _rounded_change(values: Any, changes: Any) -> Any:
    return values[1], changes[0].astype(values[1].dtype)


def cross_entropy(original: Function) -> Function:
    def loss(logits: jax.Array, targets: jax.Array, z_loss: float = 0.0, residual_dtype: Any = None) -> Any:
        if z_loss:
            return original(logits, targets, z_loss, residual_dtype)
        losses = _losses(logits, targets, residual_dtype or logits.dtype)
        return losses, jnp.zeros_like(losses)

    return loss


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _losses(logits: jax.Array, targets: jax.Array, kept: Any) -> jax.Array:
    """The one-hot `targets` pick from the plain logits, so XLA can do that while it finds their maximum."""
    return jax.nn.logsumexp(logits, -1) - (targets * logits).sum(-1)


@_losses.defjvp
def _loss_changes(kept: Any, values: Any, changes: Any) -> Any:
    logits, targets = values
    total = jax.nn.logsumexp(logits, -1, keepdims=True)
    slopes = jnp.exp(logits.astype(kept) - total) - targets
    return total[..., 0] - (targets * logits).sum(-1), (slopes * changes[0]).sum(-1)
