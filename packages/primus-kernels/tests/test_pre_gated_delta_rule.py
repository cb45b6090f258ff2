from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from primus_kernels import pre_gated_delta_rule

gpu = partial(pytest.param, marks=pytest.mark.gpu)


def oracle(x, weight, A_log, dt_bias, bias=None, *, key_heads, key_dim, value_dim):
    heads, channels = len(A_log), len(weight)
    qkv, z, b, a = x.split([channels, heads * value_dim, heads, heads], -1)
    qkv = F.conv1d(F.pad(qkv.mT, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=channels)
    qk, v = F.silu(qkv).mT.split([2 * key_heads * key_dim, heads * value_dim], -1)
    qk = qk.unflatten(-1, (2 * key_heads, key_dim))
    q, k = (
        (qk / (qk.square().sum(-1, True) + 1e-6).sqrt()).repeat_interleave(heads // key_heads, 2).chunk(2, 2)
    )
    v, z = v.unflatten(-1, (heads, value_dim)), z.unflatten(-1, (heads, value_dim))
    return q, k, v, z, b.sigmoid(), -A_log.exp() * F.softplus(a + dt_bias)


def ours(x, weight, A_log, dt_bias, bias=None, **options):
    return pre_gated_delta_rule(x, weight, A_log, dt_bias, conv_bias=bias, **options)


def draw(device, dtype, batch, length, heads, width=4, *, key_heads, key_dim, value_dim):
    channels = 2 * key_heads * key_dim + heads * value_dim
    shapes = [(batch, length, channels + heads * (value_dim + 2)), (channels, width), heads, heads, channels]
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "batch", "length", "key_heads", "heads", "key_dim", "value_dim", "width"),
    [
        (torch.float32, 2, 5, 3, 6, 96, 50, 4),
        (torch.bfloat16, 1, 9, 2, 2, 16, 8, 3),
        gpu(torch.bfloat16, 2, 1000, 16, 32, 128, 128, 4),
        gpu(torch.float16, 3, 259, 5, 15, 96, 192, 4),
    ],
)
def test_matches_the_unfused_layer(
    dtype, batch, length, key_heads, heads, key_dim, value_dim, width, impl, device, assert_matches
):
    sizes = {"key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim}
    inputs = draw(device, dtype, batch, length, heads, width, **sizes)
    assert_matches(partial(ours, **sizes, impl=impl), partial(oracle, **sizes), *inputs)


@pytest.mark.parametrize(
    ("lengths", "dim", "dtype"),
    [([1, 0, 2, 130], 8, torch.float32), gpu([1, 0, 2, 128, 129, 700, 3, 0], 128, torch.bfloat16)],
)
def test_nothing_crosses_a_boundary(lengths, dim, dtype, impl, device, assert_matches):
    sizes = {"key_heads": 1, "key_dim": dim, "value_dim": dim}
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], device=device, dtype=torch.int32)

    def one_by_one(x, *parameters):
        results = [oracle(part, *parameters, **sizes) for part in x.split(lengths, 1) if part.numel()]
        return [torch.cat(parts, 1) for parts in zip(*results, strict=True)]

    without_bias = draw(device, dtype, 1, sum(lengths), 2, **sizes)[:4]
    assert_matches(partial(ours, **sizes, cu_seqlens=cu_seqlens, impl=impl), one_by_one, *without_bias)


def test_sequence_first_input_needs_no_copy(device):
    sizes = {"key_heads": 1, "key_dim": 8, "value_dim": 8}
    x, *parameters = draw(device, torch.float32, 3, 2, 2, **sizes)
    transposed = x.transpose(0, 1)
    outputs = ours(transposed, *parameters, **sizes, impl="triton")
    assert outputs[3].untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
    (grad,) = torch.autograd.grad(outputs[0].sum(), transposed)
    assert grad.stride() == transposed.stride()


def test_extreme_steps_keep_their_relative_accuracy(impl, device):
    sizes = {"key_heads": 1, "key_dim": 8, "value_dim": 8}
    x, weight, A_log, _, _ = draw(device, torch.float32, 1, 3, 4, **sizes)
    inputs = [x, weight, A_log, torch.tensor([-30.0, -12.0, 19.0, 100.0], device=device)]
    expected = oracle(*(tensor.double() for tensor in inputs), **sizes)[5]
    torch.testing.assert_close(ours(*inputs, **sizes, impl=impl)[5].double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qkvzba": torch.ones(1, 5, 51)}, ValueError, r"qkvzba must have shape \[batch, length, 52\]"),
        ({"qkvzba": torch.ones(1, 5, 52).double()}, TypeError, "qkvzba must have dtype"),
        ({"conv_weight": torch.ones(31, 4)}, ValueError, r"conv_weight must have shape \[32, width\]"),
        ({"dt_bias": torch.ones(3)}, ValueError, r"dt_bias must have shape \[2\]"),
        ({"key_heads": 3}, ValueError, "not a multiple of key_heads=3"),
        ({"key_dim": 0}, ValueError, "key_dim must be positive"),
        ({"A_log": torch.ones(2, device="meta")}, ValueError, "A_log is on meta"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    good = {"qkvzba": torch.ones(1, 5, 52), "conv_weight": torch.ones(32, 4), "A_log": torch.ones(2)}
    good |= {"dt_bias": torch.ones(2), "key_heads": 1, "key_dim": 8, "value_dim": 8}
    with pytest.raises(error, match=message):
        pre_gated_delta_rule(**good | change)
