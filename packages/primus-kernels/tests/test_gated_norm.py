from functools import partial

import pytest
import torch
import torch.nn.functional as F

from primus_kernels import gated_rms_norm

gpu = partial(pytest.param, marks=pytest.mark.gpu)
both_orders = pytest.mark.parametrize("gate_first", [True, False])


def oracle(x, gate, weight, *, gate_first, group_size=None, eps=1e-6):
    size = group_size or len(weight)
    x, gate = x.flatten(2), F.silu(gate.flatten(2))
    groups = (x * gate if gate_first else x).split(size, -1)
    normed = torch.cat([F.rms_norm(group, (size,), eps=eps) for group in groups], -1)
    normed = normed * weight.repeat(x.shape[2] // len(weight))
    return normed if gate_first else normed * gate


def leaves(device, dtype, *shapes):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@both_orders
@pytest.mark.parametrize(
    ("shape", "group_size", "gains", "dtype", "eps"),
    [
        ((3, 7, 5, 50), None, 50, torch.float32, 0.0),
        ((2, 3, 6, 350), 700, 2100, torch.float32, 0.5),
        ((1, 5, 2100), None, 2100, torch.bfloat16, 1e-6),
        ((5, 1, 3, 33), None, 99, torch.float16, 1e-6),
        gpu((1001, 4, 32, 64), 2048, 2048, torch.bfloat16, 1e-5),
        gpu((2, 1001, 32, 128), None, 128, torch.bfloat16, 1e-6),
        gpu((3, 259, 30, 80), 480, 2400, torch.float16, 1e-6),
        gpu((2, 300, 8192), None, 8192, torch.bfloat16, 1e-6),
    ],
)
def test_matches_fp64(shape, group_size, gains, dtype, eps, gate_first, impl, device, assert_matches):
    options = {"gate_first": gate_first, "group_size": group_size, "eps": eps}
    inputs = leaves(device, dtype, shape, shape, gains)
    assert_matches(partial(gated_rms_norm, **options, impl=impl), partial(oracle, **options), *inputs)


@both_orders
def test_a_transpose_a_slice_and_an_fp32_weight(gate_first, impl, device, assert_matches):
    def through(norm):
        def function(x, projected, weight):
            gate = projected[..., 3:51].unflatten(-1, (3, 16))
            return norm(x.transpose(0, 1), gate, weight[::2], gate_first=gate_first).transpose(0, 1)

        return function

    inputs = leaves(device, torch.bfloat16, (2, 5, 3, 16), (5, 2, 55)) + leaves(device, torch.float32, 32)
    assert_matches(through(partial(gated_rms_norm, impl=impl)), through(oracle), *inputs)


@both_orders
def test_gates_far_from_zero_stay_finite(gate_first, impl, device, assert_matches):
    x, weight = leaves(device, torch.float32, (1, 2, 4), 4)
    gate = torch.tensor([[[-1e4, -80, 0, 3], [90, -3, 1, 200]]], device=device, requires_grad=True)
    functions = partial(gated_rms_norm, impl=impl), oracle
    assert_matches(*(partial(function, gate_first=gate_first) for function in functions), x, gate, weight)


def test_the_result_is_contiguous_and_the_gradient_keeps_the_order_of_x(device):
    x, gate, weight = leaves(device, torch.float32, (2, 5, 3, 8), (5, 2, 3, 8), 8)
    y = gated_rms_norm(x.transpose(0, 1), gate, weight, gate_first=False, impl="triton")
    assert (y.shape, y.is_contiguous()) == ((5, 2, 24), True)
    assert torch.autograd.grad(y.sum(), x)[0].is_contiguous()


def test_conventions_match_transformers(impl, device, assert_close):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

    x, gate = leaves(device, torch.float32, (2, 3, 40), (2, 3, 40))
    for theirs, options in (
        (Zamba2RMSNormGated(40, group_size=10), {"gate_first": True, "group_size": 10}),
        (Qwen3_5RMSNormGated(40), {"gate_first": False}),
    ):
        weight = torch.nn.init.normal_(theirs.to(device).weight)
        assert_close(gated_rms_norm(x, gate, weight, **options, impl=impl), theirs(x, gate))


@pytest.mark.gpu
@pytest.mark.nightly
def test_offsets_past_two_to_the_31(device):
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    length = 2**31 // 4096 + 8
    x, gate, weight = leaves(device, torch.bfloat16, (2, length, 2048), (length, 2, 2048), 2048)

    def last_tokens(x, gate):
        y = gated_rms_norm(x, gate, weight, gate_first=True)
        return [each[-4:] for each in (y, *torch.autograd.grad(y, (x, gate), y.detach()))]

    x = x.transpose(0, 1)
    assert all(map(torch.equal, last_tokens(x, gate), last_tokens(x[-4:], gate[-4:])))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 8)}, ValueError, r"x must have 3 or 4 dimensions, not shape \[2, 8\]"),
        ({"gate": torch.ones(1, 2, 4)}, ValueError, r"gate must have shape \[1, 2, 8\]"),
        ({"gate": torch.ones(1, 2, 8).half()}, TypeError, r"gate must have dtype torch\.float32"),
        ({"group_size": 3}, ValueError, "group_size must divide the 8 channels"),
        ({"group_size": 0}, ValueError, "group_size must divide the 8 channels"),
        ({"weight": torch.ones(3)}, ValueError, "not 3. Its default is the size of weight"),
        ({"group_size": 4, "weight": torch.ones(2)}, ValueError, r"weight must have shape \[8\], or \[4\]"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "weight is on meta, but x is on cpu"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    inputs = {"x": torch.ones(1, 2, 8), "gate": torch.ones(1, 2, 8), "weight": torch.ones(8)}
    with pytest.raises(error, match=message):
        gated_rms_norm(**inputs | change, gate_first=True)


@pytest.mark.parametrize("size", [(0, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("impl", ["reference", "triton"])
def test_no_tokens_give_a_zero_weight_gradient(size, impl, device):
    x, gate, weight = leaves(device, torch.float32, (*size, 2, 8), (*size, 2, 8), 8)
    gated_rms_norm(x, gate, weight, gate_first=True, impl=impl).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))
