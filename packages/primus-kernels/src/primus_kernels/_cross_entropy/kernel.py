"""For a row of logits z with target t:

    loss = logsumexp(z) - z[t]        dz = weight · (g · exp(z - logsumexp(z)) - onehot(t))

g = 1 + 2 · Z_LOSS · logsumexp(z) adds the gradient of the z-loss, Z_LOSS · logsumexp(z)².
With a soft cap, z is CAP · tanh(x / CAP) of the stored x, and dx = dz · (1 - (z / CAP)²).
dz overwrites z. Columns from `VALID` on are padding: they stay out of the sum and get a zero gradient.

With two exponentials for every two bytes, instructions limit this kernel as much as memory does. So the loops
work in base 2, only the blocks that reach the padding have masks, and the target is put right afterwards.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3.0e38)  # stands in for -inf, whose difference from itself is NaN


@triton.jit
def _capped(x, CAP: tl.constexpr):
    z = x.to(tl.float32)
    if CAP != 0:
        root = tl.rsqrt(1.0 + tl.exp2(z * (2 * _LOG2_E / CAP)))  # its square is a cheap reciprocal
        z = CAP - 2 * CAP * root * root
    return z


@triton.jit
def _through_cap(dz, z, CAP: tl.constexpr):
    if CAP != 0:
        dz *= tl.maximum(1.0 - z * z * (1.0 / (CAP * CAP)), 0.0)  # the padding's z is infinite
    return dz


@triton.jit
def _load_edge(logits_ptr, columns, STRIDE: tl.constexpr, VALID: tl.constexpr, CAP: tl.constexpr):
    z = _capped(tl.load(logits_ptr + columns, mask=columns < STRIDE), CAP)
    return tl.where(columns < VALID, z, float("-inf"))


@triton.jit
def _add_block(tops, sums, z):
    """A lane is one thread's vector load. Each keeps its own maximum, so threads meet only at the end."""
    higher = tl.maximum(tops, tl.max(z, axis=1) * _LOG2_E)
    return higher, sums * tl.exp2(tops - higher) + tl.sum(tl.exp2(z * _LOG2_E - higher[:, None]), axis=1)


@triton.jit
def cross_entropy_rows(
    logits_ptr, target_ptr, weight_ptr, logsumexp_ptr, picked_ptr, first_id,
    STRIDE: tl.constexpr, VALID: tl.constexpr, STATISTICS: tl.constexpr, GRADIENT: tl.constexpr,
    Z_LOSS: tl.constexpr, CAP: tl.constexpr, LANES: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """With `STATISTICS`, store the row's logsumexp and its target's logit (0 if another rank has it).

    With `GRADIENT`, overwrite the row, using the logsumexp just found or else the one given.
    """
    BLOCK: tl.constexpr = LANES * RUN
    EDGE: tl.constexpr = VALID // BLOCK * BLOCK
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * STRIDE
    target = tl.load(target_ptr + row) - first_id
    held = (target >= 0) & (target < VALID)
    picked = tl.where(held, _capped(tl.load(logits_ptr + target, mask=held, other=0.0), CAP), 0.0)
    tile = tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]

    if STATISTICS:
        tops = tl.full([LANES], _LOWEST, tl.float32)
        sums = tl.zeros([LANES], tl.float32)
        for start in range(0, EDGE, BLOCK):
            tops, sums = _add_block(tops, sums, _capped(tl.load(logits_ptr + start + tile), CAP))
        if EDGE < VALID:
            tops, sums = _add_block(tops, sums, _load_edge(logits_ptr, EDGE + tile, STRIDE, VALID, CAP))
        top = tl.max(tops, axis=0)
        shift = top + tl.log2(tl.sum(sums * tl.exp2(tops - top), axis=0))
        tl.store(logsumexp_ptr + row, shift / _LOG2_E)
        tl.store(picked_ptr + row, picked)
    else:
        shift = tl.load(logsumexp_ptr + row) * _LOG2_E

    if GRADIENT:
        weight = tl.load(weight_ptr + row)
        growth = 1.0
        if Z_LOSS != 0:
            growth += 2 * Z_LOSS / _LOG2_E * shift
        grown = weight * growth
        tl.debug_barrier()  # every thread has read the target's logit
        # Backwards, because the end of the row is the part most likely to be still in the cache.
        for start in range(EDGE, STRIDE, BLOCK):
            z = _load_edge(logits_ptr, start + tile, STRIDE, VALID, CAP)
            dz = _through_cap(grown * tl.exp2(z * _LOG2_E - shift), z, CAP)
            tl.store(logits_ptr + start + tile, dz, mask=start + tile < STRIDE, cache_modifier=".cs")
        for done in range(0, EDGE, BLOCK):
            block_ptr = logits_ptr + (EDGE - BLOCK - done) + tile
            z = _capped(tl.load(block_ptr, eviction_policy="evict_first"), CAP)
            tl.store(
                block_ptr, _through_cap(grown * tl.exp2(z * _LOG2_E - shift), z, CAP), cache_modifier=".cs"
            )
        tl.debug_barrier()  # the loops have written the target's column
        dpicked = weight * (growth * tl.exp2(picked * _LOG2_E - shift) - 1.0)
        tl.store(logits_ptr + target, _through_cap(dpicked, picked, CAP), mask=held)
