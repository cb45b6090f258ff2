"""For a row of student logits s, teacher logits t and target y, with q = softmax(s / T) and p = softmax(t / T):

    KL = Σ p (t - s) / T - logsumexp(t / T) + logsumexp(s / T)        CE = logsumexp(s) - s[y]
    ds = soft · (q - p) + hard · (softmax(s) - onehot(y))

ds overwrites s. A row's statistics are those three logsumexps, Σ p (t - s) / T and s[y], in the reference's order.
Soft caps are as in the cross-entropy.
Columns from `VALID` on are padding: they stay out of the sums and get a zero gradient.
"""

import triton
import triton.language as tl

from primus_kernels._cross_entropy.kernel import _capped, _through_cap

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1.0e18)  # stands in for -inf, whose difference from itself is NaN


@triton.jit
def _load(row_ptr, columns, STRIDE: tl.constexpr, VALID: tl.constexpr, CAP: tl.constexpr):
    """In base 2."""
    z = _capped(tl.load(row_ptr + columns, mask=columns < STRIDE), CAP)
    return tl.where(columns < VALID, z * _LOG2_E, _LOWEST)


@triton.jit
def _add_block(tops, sums, z):
    """Each lane keeps its own maximum. Also returns the block's terms, and the factor for the earlier ones."""
    higher = tl.maximum(tops, tl.max(z, axis=1))
    terms, fade = tl.exp2(z - higher[:, None]), tl.exp2(tops - higher)
    return higher, sums * fade + tl.sum(terms, axis=1), terms, fade


@triton.jit
def _over_lanes(tops, sums):
    top = tl.max(tops, axis=0)
    return top, tl.sum(sums * tl.exp2(tops - top), axis=0)


@triton.jit
def _logsumexp(tops, sums):
    top, total = _over_lanes(tops, sums)
    return (top + tl.log2(total)) / _LOG2_E


@triton.jit(do_not_specialize_on_alignment=["target_ptr", "statistics_ptr"])
def kl_statistics(
    student_ptr, teacher_ptr, target_ptr, statistics_ptr, first_id, inverse_temperature,
    STRIDE: tl.constexpr, VALID: tl.constexpr, CAP: tl.constexpr, TEACHER_CAP: tl.constexpr,
    TEMPERED: tl.constexpr, LANES: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    student_ptr += row * STRIDE
    teacher_ptr += row * STRIDE
    tile = tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    lowest, zeros = tl.full([LANES], -3.0e38, tl.float32), tl.zeros([LANES], tl.float32)
    q_tops, q_sums, p_tops, p_sums, plain_tops, plain_sums, gaps = (
        lowest,
        zeros,
        lowest,
        zeros,
        lowest,
        zeros,
        zeros,
    )
    for start in range(0, STRIDE, LANES * RUN):
        s = _load(student_ptr, start + tile, STRIDE, VALID, CAP)
        t = _load(teacher_ptr, start + tile, STRIDE, VALID, TEACHER_CAP)
        if TEMPERED:
            plain_tops, plain_sums, _, _ = _add_block(plain_tops, plain_sums, s)
            s, t = s * inverse_temperature, t * inverse_temperature
        q_tops, q_sums, _, _ = _add_block(q_tops, q_sums, s)
        p_tops, p_sums, terms, fade = _add_block(p_tops, p_sums, t)
        gaps = gaps * fade + tl.sum(tl.where(start + tile < VALID, terms * (t - s), 0.0), axis=1)
    target = tl.load(target_ptr + row) - first_id
    held = (target >= 0) & (target < VALID)
    picked = tl.where(held, _capped(tl.load(student_ptr + target, mask=held, other=0.0), CAP), 0.0)
    tempered = _logsumexp(q_tops, q_sums)
    statistics_ptr += row * 5
    tl.store(statistics_ptr, tempered)
    tl.store(statistics_ptr + 1, _logsumexp(p_tops, p_sums))
    tl.store(statistics_ptr + 2, _logsumexp(plain_tops, plain_sums) if TEMPERED else tempered)
    tl.store(statistics_ptr + 3, _over_lanes(p_tops, gaps)[1] / _over_lanes(p_tops, p_sums)[1] / _LOG2_E)
    tl.store(statistics_ptr + 4, picked)


@triton.jit(do_not_specialize_on_alignment=["target_ptr", "statistics_ptr"])
def kl_gradient(
    student_ptr, teacher_ptr, target_ptr, statistics_ptr, first_id, inverse_temperature, soft, hard,
    STRIDE: tl.constexpr, VALID: tl.constexpr, CAP: tl.constexpr, TEACHER_CAP: tl.constexpr,
    LABELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row whose target is negative gets no gradient."""
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    statistics_ptr += row * 5
    s = _load(student_ptr + row * STRIDE, columns, STRIDE, VALID, CAP)
    t = _load(teacher_ptr + row * STRIDE, columns, STRIDE, VALID, TEACHER_CAP)
    q = tl.exp2(s * inverse_temperature - tl.load(statistics_ptr) * _LOG2_E)
    p = tl.exp2(t * inverse_temperature - tl.load(statistics_ptr + 1) * _LOG2_E)
    ds, target = soft * (q - p), tl.load(target_ptr + row)
    if LABELS:
        plain = tl.exp2(s - tl.load(statistics_ptr + 2) * _LOG2_E)
        ds += hard * (plain - tl.where(columns == target - first_id, 1.0, 0.0))
    ds = tl.where((target >= 0) & (columns < VALID), _through_cap(ds, s / _LOG2_E, CAP), 0.0)
    tl.store(student_ptr + row * STRIDE + columns, ds, mask=columns < STRIDE)
