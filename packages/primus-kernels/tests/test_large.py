"""Tensors of over 2**31 elements, checked at their far end, where a 32-bit offset would have wrapped."""

import pytest
import torch

import primus_kernels as kernels
from primus_kernels._cross_entropy import chunks

pytestmark = pytest.mark.gpu

WIDTH = 4096
ROWS = 2**31 // WIDTH + 64


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def rope(x, impl):
    heads = x.view(len(x), 32, 128)
    positions = torch.full([len(x)], 7, device="cuda", dtype=torch.int32)
    return kernels.rope(heads, heads[:, :1], positions, frequencies(), layout="thd", impl=impl)[0]


def split_qkv_rope(x, impl):
    positions = torch.full([1, len(x)], 7, device="cuda", dtype=torch.int32)
    return kernels.split_qkv_rope(
        x[:, None], positions, frequencies(), num_heads=24, num_kv_heads=4, impl=impl
    )[0]


def frequencies():
    return torch.linspace(0, 1, 64, device="cuda")


def round_trip(x, impl):
    plan = kernels.moe_plan(torch.arange(len(x), device="cuda", dtype=torch.int32)[:, None] % 8, 8, impl=impl)
    probs = torch.full([len(x), 1], 0.5, device="cuda")
    return kernels.moe_unpermute(kernels.moe_permute(x, plan, impl=impl), plan, probs, impl=impl)


def swap_last_rows(x, impl):
    sizes, order = torch.tensor([[len(x) - 5, 2, 3], [0, 2, 1]], device="cuda", dtype=torch.int32)
    return kernels.moe_reorder_chunks(x, sizes, order, impl=impl)


ROW_OPS = {
    "add_rms_norm": lambda x, impl: kernels.add_rms_norm(x, x, x.new_ones(WIDTH), impl=impl)[0],
    "swiglu": kernels.swiglu,
    "rope": rope,
    "split_qkv_rope": split_qkv_rope,
    "moe_permute": round_trip,
    "moe_reorder_chunks": swap_last_rows,
}


@pytest.mark.parametrize("name", ROW_OPS)
def test_the_last_rows(name, assert_close):
    x = randn(ROWS, WIDTH)
    tail = x[-8:].detach().requires_grad_()
    y, expected = ROW_OPS[name](x, impl="triton"), ROW_OPS[name](tail, impl="reference")
    upstream = torch.randn_like(y)
    assert_close(y[-8:], expected)
    assert_close(
        torch.autograd.grad(y, x, upstream)[0][-8:], torch.autograd.grad(expected, tail, upstream[-8:])[0]
    )


def test_adamw(assert_close):
    tensors = [torch.rand(2**31 + 77, device="cuda") for _ in range(4)]
    tails = [tensor[-5000:].clone() for tensor in tensors]
    options = {"step": 3, "lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
    kernels.adamw_step(*tensors, **options, impl="triton")
    kernels.adamw_step(*tails, **options, impl="reference")
    for tensor, tail in zip(tensors, tails, strict=True):
        assert_close(tensor[-5000:], tail)


def test_one_chunk_of_logits(monkeypatch, assert_close):
    monkeypatch.setattr(chunks, "_chunk_sizes", lambda tokens, *_: [tokens])
    hidden, weight, target = (
        randn(17000, 16),
        randn(128256, 16),
        torch.randint(128256, [17000], device="cuda"),
    )
    tail = hidden[-8:].detach().requires_grad_()
    kernels.linear_cross_entropy(hidden, weight, target, reduction="sum", impl="triton").backward()
    kernels.linear_cross_entropy(tail, weight, target[-8:], reduction="sum", impl="reference").backward()
    assert_close(hidden.grad[-8:], tail.grad)
