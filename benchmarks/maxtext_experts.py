"""The grouped products that JAX offers for experts, on one GPU: `uv run --package primus-maxtext --extra cuda`.

The product is Qwen3-30B-A3B's first, for 8,192 tokens, with its two gradients. Tokamax's Triton kernel needs
`--with jax-triton`. `ragged_dot` needs about 64 GiB at this size.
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

ROWS, EXPERTS, WIDTH, FFN = 8192 * 8, 128, 2048, 768


def with_tokamax(implementation, rows, weights, sizes):
    sizes = tokamax.RaggedDotGroupSizes(sizes, ROWS)
    return tokamax.ragged_dot(rows, weights, sizes, implementation=implementation)


CANDIDATES = {
    "Tokamax, Mosaic GPU": partial(with_tokamax, "mosaic"),
    "Tokamax, Triton": partial(with_tokamax, "triton"),
    "jax.lax.ragged_dot": jax.lax.ragged_dot,
}


def both_ways(product, rows, weights, sizes, upstream):
    output, backward = jax.vjp(lambda *operands: product(*operands, sizes), rows, weights)
    return output, *backward(upstream)


def main():
    flags.FLAGS.mark_as_parsed()
    shapes = (ROWS, WIDTH), (EXPERTS, WIDTH, FFN), (ROWS, FFN)
    rows, weights, upstream = (
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)
    )
    sizes = np.random.default_rng(0).multinomial(ROWS, [1 / EXPERTS] * EXPERTS).astype(np.int32)
    inputs, first = (rows, weights, jnp.asarray(sizes), upstream), None
    print(jax.devices()[0].device_kind, f"JAX {jax.__version__}", sep=", ")
    print("\n| Product | ms | Scratch GiB | Difference from the first |\n|---|--:|--:|--:|")
    for name, product in CANDIDATES.items():
        try:
            compiled, times = jax.jit(partial(both_ways, product)).lower(*inputs).compile(), []
            for _ in range(8):
                began = time.perf_counter()
                results = jax.block_until_ready(compiled(*inputs))
                times.append(time.perf_counter() - began)
        except Exception as error:  # noqa: BLE001 (a kernel that does not load is a result)
            print(f"| {name} | {type(error).__name__}: {error!r:.600} | | |", flush=True)
            continue
        results = [each.astype(jnp.float32) for each in results]
        first = first or results
        apart = max(jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(results, first, strict=True))
        scratch = compiled.memory_analysis().temp_size_in_bytes / 2**30
        print(
            f"| {name} | {statistics.median(times[2:]) * 1e3:.2f} | {scratch:.1f} | {apart:.0e} |", flush=True
        )


if __name__ == "__main__":
    main()
