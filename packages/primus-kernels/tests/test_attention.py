"""Triton's interpreter cannot multiply bf16 matrices, so fp16 stands for the 16-bit path without a GPU."""

from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from primus_kernels import attention

gpu = partial(pytest.param, marks=pytest.mark.gpu)


def visible(queries, keys, window, device):
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask if window is None else mask.triu(keys - queries - window + 1)


def oracle(q, k, v, sinks=None, *, scale=None, window=None, softcap=None):
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    logits = q @ k.mT * (scale or q.shape[3] ** -0.5)
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    weights = logits.exp() * visible(q.shape[2], k.shape[2], window, q.device)
    mass = weights.sum(-1, True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / mass @ v).transpose(1, 2)


def ours(q, k, v, sinks=None, **options):
    return attention(q, k, v, sinks=sinks, **options)


def draw(device, dtype, batch, queries, keys, heads, key_heads, key_dim, value_dim):
    shapes = [
        (batch, queries, heads, key_dim),
        *((batch, keys, key_heads, dim) for dim in (key_dim, value_dim)),
    ]
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in [*shapes, heads]]


@pytest.mark.parametrize(
    ("dtype", "shape", "sinks", "options"),
    [
        (torch.float32, (2, 35, 35, 4, 2, 24, 8), False, {}),
        (torch.float32, (1, 135, 135, 1, 1, 8, 8), True, {"window": 97, "softcap": 2.0}),
        (torch.float32, (1, 40, 107, 2, 1, 8, 8), False, {"window": 34, "scale": 0.7}),
        (torch.float32, (1, 33, 33, 1, 1, 8, 8), True, {"window": 1}),
        (torch.float32, (1, 21, 50, 12, 2, 8, 8), True, {"window": 37}),
        (torch.float32, (1, 37, 37, 16, 1, 8, 8), True, {}),
        (torch.float16, (1, 200, 200, 2, 1, 96, 96), True, {}),
        gpu(torch.bfloat16, (2, 1000, 1000, 16, 2, 64, 64), True, {"window": 128}),
        gpu(torch.bfloat16, (2, 1000, 1000, 8, 2, 64, 64), True, {}),
        gpu(torch.bfloat16, (1, 777, 1500, 8, 2, 128, 128), False, {"window": 600, "softcap": 3.0}),
        gpu(torch.bfloat16, (1, 700, 700, 4, 4, 128, 128), False, {"window": 200}),
        gpu(torch.bfloat16, (1, 700, 700, 4, 4, 128, 128), False, {}),
        gpu(torch.bfloat16, (1, 700, 700, 4, 4, 192, 128), False, {}),
        gpu(torch.bfloat16, (1, 700, 700, 4, 2, 256, 256), False, {"softcap": 50.0}),
        gpu(torch.bfloat16, (1, 300, 300, 4, 2, 32, 32), False, {}),
        gpu(torch.bfloat16, (1, 300, 300, 4, 2, 16, 16), True, {"window": 16}),
        gpu(torch.bfloat16, (1, 300, 300, 3, 1, 20, 13), False, {}),
        gpu(torch.float32, (1, 300, 300, 4, 2, 128, 128), True, {}),
    ],
    ids=str,
)
def test_matches_the_definition(dtype, shape, sinks, options, impl, device, assert_matches):
    inputs = draw(device, dtype, *shape)[: 3 + sinks]
    assert_matches(partial(ours, **options, impl=impl), partial(oracle, **options), *inputs)


@pytest.mark.parametrize(
    ("lengths", "window", "dim", "dtype"),
    [
        ([1, 0, 67, 2], 40, 8, torch.float32),
        gpu([0, 1, 2, 128, 0, 129, 700, 63, 0], None, 128, torch.bfloat16),
        gpu([0, 1, 2, 128, 0, 129, 700, 63, 0], 128, 64, torch.bfloat16),
    ],
    ids=str,
)
def test_nothing_crosses_a_boundary(lengths, window, dim, dtype, impl, device, assert_matches):
    def one_by_one(q, k, v, sinks):
        parts = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
        return torch.cat([oracle(*part, sinks, window=window) for part in parts], 1)

    cu_seqlens = torch.tensor([0, *accumulate(lengths)], device=device, dtype=torch.int32)
    # A sink's gradient is one sum of terms of either sign, and a relative error in bf16 needs many such sums.
    heads = 16 if dtype == torch.bfloat16 else 2
    inputs = draw(device, dtype, 1, sum(lengths), sum(lengths), heads, heads // 2, dim, dim)
    assert_matches(partial(ours, window=window, cu_seqlens=cu_seqlens, impl=impl), one_by_one, *inputs)


def test_large_logits_do_not_overflow(impl, device, assert_close):
    q, k, v, _ = draw(device, torch.float32, 1, 40, 40, 2, 1, 8, 8)
    sinks = torch.tensor([float("-inf"), 200.0], device=device)
    for options in ({"scale": 20.0}, {"scale": 20.0, "softcap": 1.0}):
        expected = oracle(q.double(), k.double(), v.double(), sinks.double(), **options)
        assert_close(ours(q, k, v, sinks, **options, impl=impl), expected)


@pytest.mark.slow
def test_conventions_match_transformers(impl, device, assert_close):
    from transformers.masking_utils import sliding_window_causal_mask_function
    from transformers.models.gemma2 import modeling_gemma2 as gemma2
    from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

    q, k, v, sinks = draw(device, torch.float32, 2, 40, 40, 4, 2, 16, 16)
    position = torch.arange(40, device=device)
    mask = sliding_window_causal_mask_function(7)(0, 0, position[:, None], position).float().log()
    layer = SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False)
    inputs = (layer, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
    expected, _ = gpt_oss.eager_attention_forward(*inputs, scaling=0.25)
    assert_close(attention(q, k, v, window=7, sinks=sinks, impl=impl), expected)
    expected, _ = gemma2.eager_attention_forward(*inputs, scaling=0.25, softcap=1.5)
    assert_close(attention(q, k, v, window=7, softcap=1.5, impl=impl), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(5, 2, 8)}, ValueError, r"q must have shape \[batch, queries, heads, key_dim\]"),
        ({"q": torch.ones(1, 5, 3, 8)}, ValueError, "3 heads of q are not a multiple of k's 2"),
        ({"q": torch.ones(1, 6, 2, 8)}, ValueError, "each query needs its own key"),
        ({"q": torch.ones(1, 4, 2, 8), "cu_seqlens": torch.tensor([0, 4])}, ValueError, "as many queries as"),
        ({"v": torch.ones(1, 5, 2, 8).half()}, TypeError, "v must have dtype torch.float32"),
        ({"v": torch.ones(1, 5, 2, 512)}, ValueError, "head sizes must be 1 to 256"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks must have shape \[2\]"),
        ({"sinks": torch.ones(2, device="meta")}, ValueError, "sinks is on meta"),
        ({"window": -1}, ValueError, "window must be positive"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        attention(**dict.fromkeys("qkv", torch.ones(1, 5, 2, 8)) | change)
