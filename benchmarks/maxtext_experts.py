"""The grouped GEMMs that JAX offers for experts, on one GPU: `uv run --package primus-maxtext --extra cuda`.

The matmul is Qwen3-30B-A3B's first, for 8,192 tokens, with its two gradients. Tokamax's Triton kernel needs
`--with jax-triton`, and a Triton newer than 3.6. `ragged_dot` needs about 64 GiB at this size.
"""

import os
import statistics
import time
from functools import partial

os.environ |= {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95"}

import jax
import jax.numpy as jnp
import numpy as np
import tokamax
from absl import flags

from primus_maxtext.patches import grouped

ROWS, EXPERTS, WIDTH, FFN = 8192 * 8, 128, 2048, 768


def with_tokamax(matmul, implementation, rows, weights, sizes):
    sizes = tokamax.RaggedDotGroupSizes(sizes, ROWS)
    return matmul(rows, weights, sizes, implementation=implementation)


CANDIDATES = {
    "tokamax": partial(with_tokamax, grouped.tokamax_gradient(tokamax.ragged_dot), "mosaic"),
    "tiles": partial(grouped.tiled(None), preferred_element_type=jnp.bfloat16),
    "Tokamax's own Mosaic kernels": partial(with_tokamax, tokamax.ragged_dot, "mosaic"),
    "Tokamax's Triton kernel": partial(with_tokamax, tokamax.ragged_dot, "triton"),
    "ragged_dot": jax.lax.ragged_dot,
}


def both_ways(matmul, rows, weights, sizes, upstream):
    output, backward = jax.vjp(lambda *operands: matmul(*operands, sizes), rows, weights)
    return output, *backward(upstream)


def one_by_one(rows, weights, sizes, upstream):
    """The same three results in fp32, from NumPy."""
    rows, weights, upstream = (np.asarray(each).astype(np.float32) for each in (rows, weights, upstream))
    groups = zip(*(np.split(each, np.cumsum(sizes)[:-1]) for each in (rows, upstream)), weights, strict=True)
    outputs, for_rows, for_weights = zip(*((x @ w, dy @ w.T, x.T @ dy) for x, dy, w in groups), strict=True)
    return np.concatenate(outputs), np.concatenate(for_rows), np.stack(for_weights)


def error_of(result, exact):
    return float(jnp.linalg.norm(result.astype(jnp.float32) - exact) / np.linalg.norm(exact))


def main():
    flags.FLAGS.mark_as_parsed()
    shapes = (ROWS, WIDTH), (EXPERTS, WIDTH, FFN), (ROWS, FFN)
    rows, weights, upstream = (
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)
    )
    sizes = np.random.default_rng(0).multinomial(ROWS, [1 / EXPERTS] * EXPERTS).astype(np.int32)
    inputs, exact = (rows, weights, jnp.asarray(sizes), upstream), one_by_one(rows, weights, sizes, upstream)
    print(jax.devices()[0].device_kind, f"JAX {jax.__version__}", sep=", ")
    print("\n| Kernel | ms | Scratch GiB | Error of the matmul and of each gradient |\n|---|--:|--:|--:|")
    for name, matmul in CANDIDATES.items():
        try:
            compiled, times = jax.jit(partial(both_ways, matmul)).lower(*inputs).compile(), []
            for _ in range(8):
                began = time.perf_counter()
                results = jax.block_until_ready(compiled(*inputs))
                times.append(time.perf_counter() - began)
        except Exception as error:  # noqa: BLE001 (a kernel that does not load is a result)
            print(f"| {name} | {type(error).__name__}: {error!r:.600} | | |", flush=True)
            continue
        errors = ", ".join(f"{error_of(*pair):.1e}" for pair in zip(results, exact, strict=True))
        scratch = compiled.memory_analysis().temp_size_in_bytes / 2**30
        print(f"| {name} | {statistics.median(times[2:]) * 1e3:.2f} | {scratch:.1f} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
