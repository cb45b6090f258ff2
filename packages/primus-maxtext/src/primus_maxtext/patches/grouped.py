"""The experts' grouped GEMM, as one batched matmul over tiles of rows that each belong to one expert."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

type Function = Callable[..., Any]


class _Tiles(NamedTuple):
    """An index past the end stands for zeros."""

    owners: jax.Array
    """[tiles]: each one's expert."""
    rows: jax.Array
    """[tiles, size]: the row in each place."""
    places: jax.Array
    """[rows]: the inverse of that."""

    def cut(self, x: jax.Array) -> jax.Array:
        return jnp.take(x, self.rows, axis=0, fill_value=0)


def tiled(original: Function) -> Function:
    def matmul(lhs: Any, rhs: Any, group_sizes: jax.Array, preferred_element_type: Any) -> Any:
        return _grouped(_by_tiles, lhs, rhs, group_sizes).astype(preferred_element_type)

    return matmul


def tokamax_gradient(original: Function) -> Function:
    def matmul(lhs: Any, rhs: Any, group_sizes: Any, **options: Any) -> Any:
        def mosaic(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> Any:
            return original(rows, weights, type(group_sizes)(sizes, len(rows)), **options)

        return _grouped(mosaic, lhs, rhs, jnp.asarray(group_sizes.value))

    return matmul


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped(matmul: Function, rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> Any:
    """`matmul` gives the result and the rows' gradient. The weights' always comes from tiles, summed in fp32."""
    return matmul(rows, weights, sizes)


def _forward(matmul: Function, rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> Any:
    return matmul(rows, weights, sizes), (rows, weights, sizes)


def _backward(matmul: Function, kept: Any, upstream: jax.Array) -> Any:
    rows, weights, sizes = kept
    tiles = _lay_out(len(rows), sizes)
    parts = jnp.einsum(
        "tri,tro->tio", tiles.cut(rows), tiles.cut(upstream), preferred_element_type=jnp.float32
    )
    total = jax.ops.segment_sum(parts, tiles.owners, len(weights), indices_are_sorted=True)
    return matmul(upstream, weights.mT, sizes).astype(rows.dtype), total.astype(weights.dtype), None


_grouped.defvjp(_forward, _backward)


def _by_tiles(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    tiles = _lay_out(len(rows), sizes)
    results = tiles.cut(rows) @ jnp.take(weights, tiles.owners, axis=0, mode="clip")
    return jnp.take(results.reshape(-1, weights.shape[2]), tiles.places, axis=0, fill_value=0)


def _lay_out(count: int, sizes: jax.Array) -> _Tiles:
    """Tiles of half an even share: at most three for each expert, and half as many rows again in padding."""
    experts = len(sizes)
    size = -(-count // (2 * experts * 8)) * 8
    spare = count // size + experts
    needed = -(-sizes // size)
    ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(needed)
    padding = (tile_ends - needed) * size - (ends - sizes)  # before each expert's first row
    owners = jnp.searchsorted(tile_ends, jnp.arange(spare), side="right", method="compare_all")
    last = jnp.minimum(owners, experts - 1)[:, None]
    rows = jnp.arange(spare * size).reshape(spare, size) - padding[last]
    groups = jnp.searchsorted(ends, jnp.arange(count), side="right", method="compare_all")
    places = jnp.arange(count) + jnp.take(padding, groups, fill_value=spare * size)
    return _Tiles(owners, jnp.where(rows < ends[last], rows, count), places)
