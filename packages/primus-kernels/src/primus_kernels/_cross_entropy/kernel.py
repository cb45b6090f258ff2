"""For a row of logits z with target t:

    loss = logsumexp(z) - z[t]        dz = weight · (exp(z - logsumexp(z)) - onehot(t))

dz overwrites z. Columns from `VALID` on are padding: they stay out of the sum and get a zero gradient.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3.0e38)  # stands in for -inf, whose difference from itself is NaN


@triton.jit
def cross_entropy_rows(
    logits_ptr, target_ptr, weight_ptr, logsumexp_ptr, picked_ptr, first_id,
    STRIDE: tl.constexpr, VALID: tl.constexpr, STATISTICS: tl.constexpr, GRADIENT: tl.constexpr,
    LANES: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """With `STATISTICS`, store the row's logsumexp and its target's logit (0 if another rank has it).

    With `GRADIENT`, overwrite the row, using the logsumexp just found or else the one given.
    """
    BLOCK: tl.constexpr = LANES * RUN
    BLOCKS: tl.constexpr = (STRIDE + BLOCK - 1) // BLOCK
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * STRIDE
    target = tl.load(target_ptr + row) - first_id
    target = tl.where((target >= 0) & (target < VALID), target, -1).to(tl.int32)
    # A lane is one thread's vector load. Each keeps its own maximum, so threads meet only after the loop.
    tile = tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]

    if STATISTICS:
        tl.store(picked_ptr + row, tl.load(logits_ptr + target, mask=target >= 0, other=0.0).to(tl.float32))
        tops = tl.full([LANES], _LOWEST, tl.float32)
        sums = tl.zeros([LANES], tl.float32)
        for block in range(BLOCKS):
            columns = block * BLOCK + tile
            z = tl.load(logits_ptr + columns, mask=columns < STRIDE).to(tl.float32)
            z = tl.where(columns < VALID, z, float("-inf"))
            higher = tl.maximum(tops, tl.max(z, axis=1))
            sums *= tl.exp2((tops - higher) * _LOG2_E)
            sums += tl.sum(tl.exp2((z - higher[:, None]) * _LOG2_E), axis=1)
            tops = higher
        top = tl.max(tops, axis=0)
        logsumexp = top + tl.log(tl.sum(sums * tl.exp(tops - top), axis=0))
        tl.store(logsumexp_ptr + row, logsumexp)
    else:
        logsumexp = tl.load(logsumexp_ptr + row)

    if GRADIENT:
        weight = tl.load(weight_ptr + row)
        tl.debug_barrier()  # the target's logit must have been read before any thread overwrites it
        for block in range(BLOCKS):
            # Last block first: the end of the row is the part most likely to be still in the cache.
            columns = (BLOCKS - 1 - block) * BLOCK + tile
            z = tl.load(logits_ptr + columns, mask=columns < STRIDE, eviction_policy="evict_first")
            p = tl.exp2((z.to(tl.float32) - logsumexp) * _LOG2_E)
            dz = tl.where(columns < VALID, weight * tl.where(columns == target, p - 1.0, p), 0.0)
            tl.store(logits_ptr + columns, dz, mask=columns < STRIDE, cache_modifier=".cs")
