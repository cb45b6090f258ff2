from functools import partial

import pytest
import torch

from primus_kernels import moe_permute, moe_plan, moe_reorder_chunks, moe_unpermute


def layout(experts, num_experts, align=1, num_rows=None):
    """The oracle, in plain Python: (token, slot) or None for each row, and where each expert ends."""
    rows, ends = [], []
    for expert in range(num_experts):
        rows += [(t, k) for t, choices in enumerate(experts) for k, e in enumerate(choices) if e == expert]
        rows += [None] * (-len(rows) % align)
        ends.append(min(len(rows), num_rows))
    return (rows + [None] * num_rows)[:num_rows], ends


def permuted(x, rows):
    return torch.stack([x[row[0]] if row else torch.zeros_like(x[0]) for row in rows])


def unpermuted(y, probs, rows):
    weights = y.new_zeros(len(probs), len(rows))
    for number, row in enumerate(rows):
        if row:
            weights[row[0], number] = probs[row]
    return weights @ y


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(
    ("top_k", "align", "num_rows", "width", "dtype"),
    [
        (3, 1, None, 24, torch.float32),
        (2, 8, None, 2100, torch.bfloat16),
        (3, 4, 16, 24, torch.float16),  # more routed tokens than rows
        (1, 1, 20, 7, torch.float32),
    ],
)
def test_matches_a_python_loop(top_k, align, num_rows, width, dtype, impl, device, assert_matches):
    # Expert 2 has no tokens, a token may name an expert twice, and -1, 5 and 2**32 route nowhere.
    experts = torch.tensor([-1, 0, 0, 1, 1, 3, 3, 4, 4, 5, 2**32])[torch.randint(11, (13, top_k))].to(device)
    plan = moe_plan(experts, 5, align=align, num_rows=num_rows, impl=impl)
    rows, ends = layout(experts.tolist(), 5, align, plan.num_rows)
    assert plan.offsets.tolist() == ends
    assert plan.tokens_per_expert.tolist() == [sum(experts[r] == e for r in rows if r) for e in range(5)]

    x, y = leaf(13, width, device=device, dtype=dtype), leaf(len(rows), width, device=device, dtype=dtype)
    assert torch.equal(moe_permute(x, plan, impl=impl), permuted(x, rows))
    assert_matches(lambda x: moe_permute(x, plan, impl=impl), partial(permuted, rows=rows), x)
    unpermute = partial(moe_unpermute, impl=impl)
    probs = leaf(13, top_k, device=device)
    assert_matches(lambda y, p: unpermute(y, plan, p), partial(unpermuted, rows=rows), y, probs)
    assert_matches(lambda y: unpermute(y, plan), lambda y: unpermuted(y, torch.ones_like(probs), rows), y)


def test_a_mask_with_uneven_rows_and_dense_probs(impl, device, assert_matches):
    mask = torch.tensor([[0, 0, 0, 0, 0], [1, 0, 0, 1, 0], [0, 1, 1, 1, 1], [0, 0, 0, 0, 1]], device=device)
    plan = moe_plan(mask.bool(), 5, top_k=3, align=2, impl=impl)
    kept = [[-1] * 5, [0, -1, -1, 3, -1], [-1, 1, 2, 3, -1], [-1, -1, -1, -1, 4]]
    rows, ends = layout(kept, 5, 2, plan.num_rows)
    assert plan.offsets.tolist() == ends
    inputs = leaf(len(rows), 8, device=device), leaf(4, 5, device=device)
    assert_matches(lambda y, p: moe_unpermute(y, plan, p, impl=impl), partial(unpermuted, rows=rows), *inputs)


def test_strided_inputs_and_a_broadcast_gradient(impl, device, assert_matches):
    experts = torch.randint(4, (2, 6), device=device, dtype=torch.int32).t()
    plan = moe_plan(experts, 4, impl=impl)

    def ours(x, probs):
        y = moe_permute(x.t(), plan, impl=impl)
        return moe_unpermute(y[:, 2:], plan, probs.t(), impl=impl).sum()

    inputs = leaf(10, 6, device=device), leaf(2, 6, device=device)
    assert_matches(ours, lambda x, probs: (x[2:] * probs.sum(0)).sum(), *inputs)


@pytest.mark.parametrize("align", [1, 4])
def test_no_tokens_give_an_empty_result_attached_to_autograd(align, impl, device):
    x, probs = leaf(0, 8, device=device), leaf(0, 2, device=device)
    plan = moe_plan(torch.zeros(0, 2, dtype=torch.long, device=device), 3, align=align, impl=impl)
    y = moe_permute(x, plan, impl=impl)
    assert plan.offsets.tolist() == [0, 0, 0]
    assert not y.any()
    moe_unpermute(y, plan, probs, impl=impl).sum().backward()
    assert (x.grad.shape, probs.grad.shape) == (x.shape, probs.shape)


@pytest.mark.parametrize("spare", [0, 3])
def test_reordering_chunks_and_back(spare, impl, device, assert_matches):
    sizes, order = [3, 0, 9, 1, 4], [2, 4, 1, 0, 3]
    reorder = partial(
        moe_reorder_chunks,
        sizes=torch.tensor(sizes, device=device),
        order=torch.tensor(order, device=device),
        impl=impl,
    )

    def oracle(x):
        chunks = x.split([*sizes, spare])
        return torch.cat([*(chunks[i] for i in order), 0 * chunks[-1]])

    x = leaf(17 + spare, 1030, device=device)
    assert_matches(reorder, oracle, x)
    assert torch.equal(reorder(reorder(x), inverse=True)[:17], x[:17])


def test_bad_inputs_are_named():
    experts = torch.zeros(4, 2, dtype=torch.long)
    with pytest.raises(ValueError, match="a mask needs top_k"):
        moe_plan(experts.bool(), 2)
    with pytest.raises(ValueError, match=r"multiple of align \(4\), not 6"):
        moe_plan(experts, 2, align=4, num_rows=6)
    with pytest.raises(ValueError, match=r"x must have shape \[4, width\], not \[5, 8\]"):
        moe_permute(torch.ones(5, 8), moe_plan(experts, 2))
    with pytest.raises(ValueError, match=r"probs must have shape \[4, 2\]"):
        moe_unpermute(torch.ones(8, 8), moe_plan(experts, 3), torch.ones(4, 3))
    with pytest.raises(ValueError, match="order must be a permutation"):
        moe_reorder_chunks(torch.ones(4, 8), torch.tensor([2, 2]), torch.tensor([1, 1]))
    with pytest.raises(ValueError, match="do not fit in 4"):
        moe_reorder_chunks(torch.ones(4, 8), torch.tensor([2, 3]), torch.tensor([1, 0]))
