"""With s = softmax(z) or sigmoid(z), the chosen experts are the top k of s + bias among the best groups, and

    probs = scale · s[chosen] / Σ s[chosen]        scores = s / Σ s

Both are shares y = s / Σ s over some experts, whose gradient is ds = (dy - Σ dy · y) / Σ s.
"""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-1.0e30)  # below any score, but above the -inf of an expert that cannot be chosen


@triton.jit
def _scores(
    logits_ptr, stride, num_tokens,
    SIGMOID: tl.constexpr, EXPERTS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts = tl.arange(0, BLOCK)[None, :]
    mask = (tokens < num_tokens) & (experts < EXPERTS)
    z = tl.load(logits_ptr + tokens * stride + experts, mask=mask, other=0.0).to(tl.float32)
    z = tl.where(experts < EXPERTS, z, float("-inf"))
    if SIGMOID:
        s = tl.sigmoid(z)
    else:
        s = tl.exp(z - tl.max(z, axis=1, keep_dims=True))
        s /= _total(s)
    return s, tokens, experts, mask


@triton.jit
def _total(values):
    return tl.sum(values, axis=1, keep_dims=True)


@triton.jit
def _take_best(values, index):
    """Return the highest value of each row, its lowest index, and the rows without it."""
    top = tl.max(values, axis=1, keep_dims=True)
    best = tl.min(tl.where(values == top, index, values.shape[1]), axis=1, keep_dims=True)
    return top, best, tl.where(index == best, float("-inf"), values)


@triton.jit
def _keep_best_groups(
    choice,
    experts,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
):
    GROUP_BLOCK: tl.constexpr = triton.next_power_of_2(GROUPS)
    groups = tl.arange(0, GROUP_BLOCK)[None, :]
    standing = tl.full([choice.shape[0], GROUP_BLOCK], float("-inf"), tl.float32)
    for group in range(GROUPS):
        members = tl.where(experts // SIZE == group, choice, float("-inf"))
        total = tl.zeros([choice.shape[0], 1], tl.float32)
        for _ in tl.static_range(GROUP_TOP_K):
            top, _best, members = _take_best(members, experts)
            total += top
        standing = tl.where(groups == group, total, standing)
    kept = tl.full(choice.shape, float("-inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        _top, best, standing = _take_best(standing, groups)
        kept = tl.where(experts // SIZE == best, choice, kept)
    return kept


@triton.jit(do_not_specialize=["num_tokens"])
def route_forward(
    logits_ptr, bias_ptr, probs_ptr, chosen_ptr, scores_ptr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_TOP_K: tl.constexpr, stride, num_tokens, scale,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    s, tokens, experts, mask = _scores(logits_ptr, stride, num_tokens, SIGMOID, EXPERTS, TOKENS, BLOCK)
    tl.store(scores_ptr + tokens * EXPERTS + experts, s / (_total(s) + 1e-20) if SIGMOID else s, mask=mask)
    choice = s
    if bias_ptr is not None:
        choice += tl.load(bias_ptr + experts, mask=experts < EXPERTS, other=0.0).to(tl.float32)
    # NaN fails the comparison too, so even then the chosen experts are distinct and in range.
    choice = tl.where(experts < EXPERTS, tl.where(choice > _LOWEST, choice, _LOWEST), float("-inf"))
    if TOP_GROUPS < GROUPS:
        choice = _keep_best_groups(choice, experts, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, GROUP_TOP_K)

    SLOTS: tl.constexpr = triton.next_power_of_2(TOP_K)
    slots = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros([TOKENS, SLOTS], tl.int32)
    probs = tl.zeros([TOKENS, SLOTS], tl.float32)
    for slot in range(TOP_K):
        _top, best, choice = _take_best(choice, experts)
        chosen = tl.where(slots == slot, best, chosen)
        probs = tl.where(slots == slot, _total(tl.where(experts == best, s, 0.0)), probs)
    if NORMALIZE:
        probs /= _total(probs) + 1e-20
    live = (tokens < num_tokens) & (slots < TOP_K)
    tl.store(probs_ptr + tokens * TOP_K + slots, probs * scale, mask=live)
    tl.store(chosen_ptr + tokens * TOP_K + slots, chosen, mask=live)


@triton.jit
def _share_gradient(dy, s):
    total = _total(s) + 1e-20
    return (dy - _total(dy * s) / total) / total


@triton.jit(do_not_specialize=["num_tokens"])
def route_backward(
    logits_ptr, chosen_ptr, dprobs_ptr, dscores_ptr, dlogits_ptr, stride, num_tokens, scale,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    s, tokens, experts, mask = _scores(logits_ptr, stride, num_tokens, SIGMOID, EXPERTS, TOKENS, BLOCK)
    ds = tl.zeros_like(s)
    if dprobs_ptr is not None:
        taken = tl.zeros_like(s)
        for slot in range(TOP_K):
            here = experts == tl.load(chosen_ptr + tokens * TOP_K + slot, mask=tokens < num_tokens, other=0)
            dprob = tl.load(dprobs_ptr + tokens * TOP_K + slot, mask=tokens < num_tokens, other=0.0)
            ds, taken = tl.where(here, dprob * scale, ds), tl.where(here, 1.0, taken)
        if NORMALIZE:
            ds = taken * _share_gradient(ds, taken * s)
    if dscores_ptr is not None:
        dscores = tl.load(dscores_ptr + tokens * EXPERTS + experts, mask=mask, other=0.0)
        ds += _share_gradient(dscores, s) if SIGMOID else dscores
    dz = ds * s * (1.0 - s) if SIGMOID else s * (ds - _total(ds * s))
    tl.store(dlogits_ptr + tokens * EXPERTS + experts, dz, mask=mask)
