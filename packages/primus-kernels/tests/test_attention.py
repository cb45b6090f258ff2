"""Triton's interpreter cannot multiply bf16 matrices, so fp16 stands for the 16-bit path without a GPU."""

import os
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from primus_kernels import attention, has_hopper_attention
from primus_kernels._attention import hopper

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
        gpu(torch.bfloat16, (3, 2100, 2100, 16, 2, 128, 128), False, {}),
        gpu(torch.bfloat16, (9, 2048, 2048, 8, 2, 128, 128), False, {}),
        gpu(torch.bfloat16, (20, 1100, 1100, 7, 1, 64, 64), False, {"window": 700}),
        gpu(torch.bfloat16, (2, 333, 1500, 8, 2, 128, 128), False, {}),
        gpu(torch.bfloat16, (1, 777, 2500, 6, 2, 64, 64), False, {"window": 600}),
        gpu(torch.bfloat16, (2, 700, 700, 4, 2, 96, 40), False, {"scale": 0.4}),
        gpu(torch.bfloat16, (5, 1100, 1100, 8, 8, 192, 128), False, {}),
        gpu(torch.bfloat16, (3, 1100, 1700, 8, 2, 256, 256), True, {"window": 600}),
        gpu(torch.float16, (3, 65, 65, 2, 2, 48, 48), False, {}),
        gpu(torch.float32, (1, 300, 300, 4, 2, 128, 128), True, {}),
    ],
    ids=str,
)
def test_matches_the_definition(dtype, shape, sinks, options, impl, device, assert_matches):
    inputs = draw(device, dtype, *shape)[: 3 + sinks]
    assert_matches(partial(ours, **options, impl=impl), partial(oracle, **options), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("room", [0, 40 << 20], ids=["recomputed", "in parts"])
@pytest.mark.parametrize("shape", [(5, 1100, 1100, 8, 8, 192, 128), (5, 1100, 1100, 8, 2, 256, 256)], ids=str)
def test_wide_heads_with_little_room_for_the_scores(shape, room, device, assert_matches, monkeypatch):
    monkeypatch.setattr(hopper, "_STORED_BYTES", room)
    assert_matches(ours, oracle, *draw(device, torch.bfloat16, *shape)[:3])


@pytest.mark.parametrize(
    ("lengths", "window", "dim", "dtype"),
    [
        ([1, 0, 67, 2], 40, 8, torch.float32),
        gpu([0, 1, 2, 128, 0, 129, 700, 63, 0], None, 128, torch.bfloat16),
        gpu([1500, 1, 2, 128, 0, 129, 700, 63, 0], None, 64, torch.bfloat16),
        gpu([1500, 1, 2, 128, 0, 129, 700, 63, 0], None, 256, torch.bfloat16),
        gpu([0, 1, 2, 128, 0, 129, 700, 63, 0], 200, 256, torch.bfloat16),
        gpu([1024, 961, 0, 1023, 1024, 1024], None, 256, torch.bfloat16),
        gpu([0, 1, 2, 128, 0, 129, 700, 63, 0], 128, 64, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("bounded", [False, True], ids=["", "max_seqlen"])
def test_nothing_crosses_a_boundary(bounded, lengths, window, dim, dtype, impl, device, assert_matches):
    def one_by_one(q, k, v, sinks):
        parts = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
        return torch.cat([oracle(*part, sinks, window=window) for part in parts], 1)

    cu_seqlens = torch.tensor([0, *accumulate(lengths)], device=device, dtype=torch.int32)
    # A sink's gradient is one sum of terms of either sign, and a relative error in bf16 needs many such sums.
    heads = 16 if dtype == torch.bfloat16 else 2
    inputs = draw(device, dtype, 1, sum(lengths), sum(lengths), heads, heads // 2, dim, dim)
    packing = {"cu_seqlens": cu_seqlens, "max_seqlen": max(lengths) if bounded else None}
    assert_matches(partial(ours, window=window, **packing, impl=impl), one_by_one, *inputs)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion on a GPU ends the process")
def test_a_sequence_over_max_seqlen_stops_the_kernel():
    qkv = [torch.ones(1, 5, 2, 8)] * 3
    with pytest.raises(RuntimeError, match="longer than max_seqlen"):
        attention(*qkv, cu_seqlens=torch.tensor([0, 1, 5]), max_seqlen=3, impl="triton")


@pytest.mark.parametrize(
    ("dtype", "tokens", "dim"), [(torch.float32, 9, 8), gpu(torch.bfloat16, 500, 64)], ids=str
)
def test_the_sequence_may_come_first(dtype, tokens, dim, impl, device, assert_matches):
    def swapped(*qkv):
        return oracle(*(x.transpose(0, 1) for x in qkv)).transpose(0, 1)

    inputs = draw(device, dtype, tokens, 3, 3, 4, 2, dim, dim)[:3]
    function = partial(attention, sequence_first=True, impl=impl)
    assert_matches(function, swapped, *inputs)
    assert function(*inputs).is_contiguous()


def differentiate(inputs, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = attention(*inputs, **options)
    return [out, *torch.autograd.grad(out, inputs, out.detach().cos())]


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
class TestSixteenBits:
    """On Hopper these run the CUDA kernels."""

    def test_hopper_runs_its_own_kernel(self, dim, device, launches):
        inputs = draw(device, torch.bfloat16, 1, 300, 300, 4, 2, dim, dim)[:3]
        differentiate(inputs)
        hopper = torch.version.cuda is not None and torch.cuda.get_device_capability() == (9, 0)
        hopper &= os.environ.get("PRIMUS_HOPPER_KERNELS") != "0"
        assert (
            has_hopper_attention(inputs[0], inputs[2])
            == hopper
            == any("backward_hopper" in each for each in launches)
        )

    def test_many_blocks_add_up_to_the_same_bits_beside_other_work(self, dim, device):
        inputs = draw(device, torch.bfloat16, 2, 4096, 4096, 16, 4, dim, dim)[:3]
        first, other = differentiate(inputs), torch.cuda.Stream()
        for _ in range(20):
            with torch.cuda.stream(other):
                torch.cuda._sleep(10**6)  # holds one processor, so that the blocks fall differently
            assert all(map(torch.equal, differentiate(inputs), first))

    def test_a_neighbour_of_nan_changes_nothing(self, dim, device):
        inputs = [x.detach() for x in draw(device, torch.bfloat16, 1, 600, 600, 4, 2, dim, dim)[:3]]
        alone = differentiate([x[:, 70:401].clone() for x in inputs])
        for x in inputs:
            x[:, :70] = x[:, 401:] = float("nan")
        packed = differentiate(inputs, cu_seqlens=torch.tensor([0, 70, 401, 600], device=device))
        assert all(torch.equal(whole[:, 70:401], part) for whole, part in zip(packed, alone, strict=True))

    def test_strides_change_no_bit(self, dim, device):
        q, k, v = draw(device, torch.bfloat16, 2, 300, 300, 4, 1, dim, dim)[:3]
        k = k[:1].expand_as(k)
        odd = torch.nn.functional.pad(v, (1, 2))[..., 1:-2]
        strided = differentiate([q.transpose(1, 2).contiguous().transpose(1, 2), k, odd])
        assert all(map(torch.equal, strided, differentiate([q, k.contiguous(), v])))

    def test_logits_that_grow_towards_the_start(self, dim, device, assert_matches):
        """Each block of keys then raises the running maximum of a kernel that walks back from the diagonal."""
        q, k, v = (x.detach() for x in draw(device, torch.float16, 1, 1000, 1000, 4, 2, dim, dim)[:3])
        q[..., 0], k[..., 0] = dim**0.5, torch.linspace(30, -30, 1000, device=device)[:, None]
        assert_matches(
            lambda v: attention(q, k, v), lambda v: oracle(q.double(), k.double(), v), v.requires_grad_()
        )


def test_large_logits_do_not_overflow(impl, device, assert_close):
    q, k, v, _ = draw(device, torch.float32, 1, 40, 40, 2, 1, 8, 8)
    sinks = torch.tensor([float("-inf"), 200.0], device=device)
    for options in ({"scale": 20.0}, {"scale": 20.0, "softcap": 1.0}):
        expected = oracle(q.double(), k.double(), v.double(), sinks.double(), **options)
        assert_close(ours(q, k, v, sinks, **options, impl=impl), expected)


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
        ({"max_seqlen": 5}, ValueError, "needs cu_seqlens"),
        ({"max_seqlen": 0, "cu_seqlens": torch.tensor([0, 5])}, ValueError, "max_seqlen must be positive"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        attention(**dict.fromkeys("qkv", torch.ones(1, 5, 2, 8)) | change)
