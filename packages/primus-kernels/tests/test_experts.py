from functools import partial

import pytest
import torch
from torch.nn.functional import silu
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from primus_kernels import moe_experts, moe_permute, moe_plan, moe_route, moe_unpermute


def oracle(x, gate_up, down, offsets):
    expert = torch.searchsorted(offsets, torch.arange(len(x), device=x.device), right=True)
    used, expert = expert < len(offsets), expert.clamp(max=len(offsets) - 1)
    gate, up = torch.einsum("rw,rfw->rf", x, gate_up[expert]).chunk(2, -1)
    return torch.einsum("rf,rwf->rw", silu(gate) * up, down[expert]) * used[:, None]


def problem(device, dtype, rows, ends):
    shapes = (rows, 32), (len(ends), 48, 32), (len(ends), 32, 24)
    tensors = [(torch.randn(shape, device=device, dtype=dtype) / 3).requires_grad_() for shape in shapes]
    return *tensors, torch.tensor(ends, device=device, dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "ends"), [(23, [0, 7, 7, 8, 19]), (0, [0, 0]), (4, [0, 0])])
def test_matches_fp64_with_idle_experts_and_spare_rows(rows, ends, dtype, impl, device, assert_matches):
    # Three roundings in a row on the way to each result.
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 1.2e-2}[dtype]
    assert_matches(
        partial(moe_experts, impl=impl), oracle, *problem(device, dtype, rows, ends), tolerance=tolerance
    )


@pytest.mark.parametrize(
    ("dtype", "rows", "ends"),
    [
        (torch.float32, 43, [0, 7, 7, 40]),
        (torch.float32, 0, [0, 0]),
        pytest.param(torch.bfloat16, 900, [0, 1, 300, 300, 877], marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_weight_gradients_go_into_the_given_buffers(dtype, rows, ends, impl, device, assert_close):
    x, *weights, offsets = problem(device, dtype, rows, ends)
    totals = [torch.ones_like(weight, dtype=torch.float32) for weight in weights]
    exact = [each.detach().double().requires_grad_() for each in (x, *weights)]
    upstream = torch.randn_like(x)
    moe_experts(x, *weights, offsets, weight_grads=totals, impl=impl).backward(upstream)
    oracle(*exact, offsets).backward(upstream.double())
    assert [weight.grad for weight in weights] == [None, None]
    for actual, expected in zip([x.grad + 1, *totals], exact, strict=True):
        assert_close(actual, expected.grad + 1, {torch.float32: 1e-5, torch.bfloat16: 1.2e-2}[dtype])


def test_a_broadcast_gradient(impl, device, assert_matches):
    inputs = problem(device, torch.float32, 9, [4, 9])
    assert_matches(lambda *x: moe_experts(*x, impl=impl).sum(), lambda *x: oracle(*x).sum(), *inputs)


def test_a_whole_layer_matches_qwen3_moe(impl, device, assert_close):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 6, "num_experts_per_tok": 2}
    block = Qwen3MoeSparseMoeBlock(
        Qwen3MoeConfig(**sizes, norm_topk_prob=True, experts_implementation="eager")
    )
    weights = [torch.nn.init.normal_(weight, std=0.3) for weight in block.to(device).parameters()]
    x = torch.randn(9, 16, device=device, requires_grad=True)

    probs, experts, _ = moe_route(x @ block.gate.weight.t(), 2, impl=impl)
    plan = moe_plan(experts, 6, align=4, impl=impl)
    y = moe_permute(x, plan, impl=impl)
    y = moe_experts(y, block.experts.gate_up_proj, block.experts.down_proj, plan.offsets, impl=impl)
    outputs = moe_unpermute(y, plan, probs, impl=impl), block(x[None])[0]

    assert_close(*outputs)
    grads = [torch.autograd.grad(output.square().sum(), [x, *weights]) for output in outputs]
    for actual, expected in zip(*grads, strict=True):
        assert_close(actual, expected)


def test_bad_inputs_are_named():
    x, gate_up, down, offsets = problem("cpu", torch.float32, 4, [2, 4])
    with pytest.raises(ValueError, match=r"gate_up_weight must have shape \[2, 48, 32\], not \[2, 32, 48\]"):
        moe_experts(x, gate_up.mT, down, offsets)
    with pytest.raises(TypeError, match=r"offsets must have dtype torch\.int32"):
        moe_experts(x, gate_up, down, offsets.long())
