"""The experts' grouped product and both its gradients, against a loop over the experts in fp64."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("count", "sizes"),
    [
        (64, [16, 16, 16, 16]),
        (100, [0, 97, 0, 3]),
        (67, [1, 9, 17, 40]),
        (50, [5, 0, 11, 0]),
        (3, [0, 0, 0, 0]),
    ],
    ids=["even", "lopsided", "just-over-tiles", "unused-rows", "no-rows"],
)
def test_tiles_match_a_loop(count, sizes, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # read on import
    import jax
    import jax.numpy as jnp

    from primus_maxtext.patches.grouped import tiled

    draw = np.random.default_rng(0).standard_normal
    rows, weights, upstream = draw((count, 12)), draw((4, 12, 20)), draw((count, 20))
    expected = np.zeros_like(upstream), np.zeros_like(rows), np.zeros_like(weights)
    for expert, end in enumerate(np.cumsum(sizes)):
        own = slice(end - sizes[expert], end)
        expected[0][own] = rows[own] @ weights[expert]
        expected[1][own] = upstream[own] @ weights[expert].T
        expected[2][expert] = rows[own].T @ upstream[own]
    rows[sum(sizes) :] = upstream[sum(sizes) :] = np.nan

    @jax.jit
    def both_ways(rows, weights, upstream):
        output, backward = jax.vjp(lambda *x: tiled(None)(*x, jnp.array(sizes), jnp.float32), rows, weights)
        return output, *backward(upstream)

    with jax.default_matmul_precision("highest"):
        for actual, wanted in zip(both_ways(rows, weights, upstream), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=2e-5)
