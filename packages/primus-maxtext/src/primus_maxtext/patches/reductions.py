"""Gradients that are sums over a micro-batch's tokens. In bf16, a sum stops growing after a few hundred terms."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from primus_maxtext.patches.hooks import Function


def embedding(original: Function) -> Function:
    def embed(self: Any, ids: jax.Array, **options: Any) -> Any:
        return original(self, ids, **options | {"lookup_fn": partial(_look_up, self.embedding.get_value())})

    return embed


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _look_up(table: jax.Array, rounded: jax.Array, ids: jax.Array, sharding: Any) -> jax.Array:
    """Rows of `rounded`, whose gradient goes to the fp32 `table`."""
    return rounded.at[ids].get(out_sharding=sharding)


@_look_up.defjvp
def _row_changes(sharding: Any, values: Any, changes: Any) -> Any:
    rows = _look_up(*values, sharding)
    return rows, changes[0].at[values[2]].get(out_sharding=sharding).astype(rows.dtype)


def expert_biases(original: Function) -> Function:
    def pick(self: Any, experts: jax.Array, *biases: jax.Array) -> Any:
        picked = original(self, experts, *(bias.astype(jnp.float32) for bias in biases))
        return tuple(rows.astype(bias.dtype) for rows, bias in zip(picked, biases, strict=True))

    return pick


def broadcast(original: Function) -> Function:
    """`jnp.sum` widens its terms. The sum that undoes a broadcast in the backward pass does not."""

    def total(terms: Any, *args: Any, **options: Any) -> Any:
        if jnp.result_type(terms) != jnp.bfloat16:
            return original(terms, *args, **options)
        return original(terms.astype(jnp.float32), *args, **options).astype(jnp.bfloat16)

    return total
