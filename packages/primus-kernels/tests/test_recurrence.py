"""`gated_delta_rule` and `mamba2_scan` against their definitions, token by token in fp64.

Triton's interpreter cannot multiply bf16 matrices, so fp16 stands for the 16-bit path without a GPU.
"""

import inspect
from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from primus_kernels import gated_delta_rule, mamba2_scan
from primus_kernels._runtime.chips import chip_at

gpu = partial(pytest.param, marks=pytest.mark.gpu)


def delta_oracle(q, k, v, g, beta, starts=(0,)):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * q.shape[3] ** -0.5, k))
    outputs = []
    for t, step in enumerate(zip(*(x.unbind(1) for x in (q, k, v, g.exp(), beta)), strict=True)):
        query, key, value, decay, strength = (x.reshape(*x.shape[:2], 1, -1) for x in step)
        if t in starts:
            state = torch.zeros_like(key.mT * value)
        state = decay * state
        state = state + key.mT * (strength * (value - key @ state))
        outputs.append((query @ state).squeeze(2))
    return torch.stack(outputs, 1)


def mamba_oracle(x, dt, A, B, C, D=None, starts=(0,)):
    B, C = (y.repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (B, C))
    outputs = []
    for t, step in enumerate(zip(*(y.unbind(1) for y in (x, dt, (dt * A).exp(), B, C)), strict=True)):
        value, size, decay, write, read = (y.reshape(*y.shape[:2], 1, -1) for y in step)
        if t in starts:
            state = torch.zeros_like(write.mT * value)
        state = decay * state + write.mT * (size * value)
        outputs.append((read @ state).squeeze(2))
    return torch.stack(outputs, 1) + (0 if D is None else D[:, None] * x)


def delta_inputs(device, dtype, batch, length, groups, heads, key_dim, value_dim):
    q, k = F.normalize(torch.randn(2, batch, length, groups, key_dim), dim=-1).to(dtype)
    v = torch.randn(batch, length, heads, value_dim).to(dtype)
    # From a memory of a few hundred tokens in the first head to a few tokens in the last.
    g = -torch.rand(batch, length, heads) * torch.logspace(-2, -0.3, heads)
    return [x.to(device).requires_grad_() for x in (q, k, v, g, torch.rand(batch, length, heads))]


def mamba_inputs(device, dtype, batch, length, groups, heads, *dims):
    # A head's gradient for A is one sum of terms of either sign. A relative error needs many such sums, or it
    # shows how near to zero the largest happened to fall.
    copies = -(-16 // heads) if torch.device(device).type == "cuda" else 1
    C, B, x, _, dt = delta_inputs(device, dtype, batch, length, groups * copies, heads * copies, *dims)
    A = -torch.logspace(-2, -0.3, heads, device=device).repeat(copies)
    D = torch.randn(heads * copies, device=device) / 4
    return [x, dt, A.requires_grad_(), B, C, D.requires_grad_()]


def delta(q, k, v, g, beta, **options):
    return gated_delta_rule(q, k, v, g=g, beta=beta, **options)


OPS = pytest.mark.parametrize(
    ("op", "oracle", "draw"),
    [(delta, delta_oracle, delta_inputs), (mamba2_scan, mamba_oracle, mamba_inputs)],
    ids=["gated_delta_rule", "mamba2_scan"],
)


@OPS
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, (2, 19, 1, 2, 40, 20)),
        (torch.float16, (1, 130, 1, 1, 96, 72)),
        # Faults of the compiler have depended on the tile, so a GPU tries each one.
        gpu(torch.bfloat16, (2, 333, 4, 4, 128, 128)),
        gpu(torch.bfloat16, (2, 200, 1, 4, 128, 64)),
        gpu(torch.bfloat16, (1, 200, 2, 4, 64, 64)),
        gpu(torch.bfloat16, (1, 200, 2, 2, 64, 128)),
        gpu(torch.bfloat16, (1, 200, 3, 3, 96, 192)),
        gpu(torch.bfloat16, (1, 200, 2, 2, 256, 256)),
        gpu(torch.bfloat16, (1, 200, 2, 4, 16, 32)),
        # Tokens of one chunk share most of the error in g's gradient, so such small states need many heads.
        gpu(torch.bfloat16, (1, 200, 16, 16, 20, 13)),
        gpu(torch.float32, (1, 200, 2, 2, 128, 128)),
        # Long enough for the Hopper kernels to start from checkpoints.
        gpu(torch.bfloat16, (2, 1100, 2, 4, 96, 136)),
        gpu(torch.float16, (1, 600, 2, 4, 128, 128)),
    ],
    ids=str,
)
def test_matches_the_recurrence(op, oracle, draw, dtype, shape, impl, device, assert_matches):
    assert_matches(partial(op, impl=impl), oracle, *draw(device, dtype, *shape))


@OPS
@pytest.mark.parametrize(
    ("lengths", "dim", "dtype"),
    [
        ([1, 0, 34, 2], 8, torch.float32),
        gpu([0, 1, 2, 64, 0, 65, 191, 63, 0], 128, torch.bfloat16),
        gpu([3, 513, 512, 600], 64, torch.bfloat16),
    ],
    ids=str,
)
def test_nothing_crosses_a_boundary(op, oracle, draw, lengths, dim, dtype, impl, device, assert_matches):
    starts = [0, *accumulate(lengths)]
    packed = partial(op, cu_seqlens=torch.tensor(starts, device=device), impl=impl)
    inputs = draw(device, dtype, 1, sum(lengths), 2, 2, dim, dim)
    assert_matches(packed, partial(oracle, starts=starts), *inputs[:5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, gpu(torch.bfloat16)], ids=str)
def test_nearly_equal_keys_without_decay(dtype, impl, device, assert_matches):
    """The hardest system to solve: inverting it by a power series loses every digit."""
    q, k, v, g, beta = (x.detach() for x in delta_inputs(device, dtype, 1, 64, 1, 1, 16, 16))
    k = F.normalize(k[:, :1] + 0.3 * k, dim=-1)
    inputs = [x.requires_grad_() for x in (q, k, v, g * 0, 0.9 + 0.1 * beta)]
    # Each write here cancels most of the last, which costs 16-bit operands up to three bits.
    tolerance = None if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    assert_matches(partial(delta, impl=impl), delta_oracle, *inputs, tolerance=tolerance)


@OPS
@pytest.mark.gpu
@pytest.mark.parametrize("asked", ["0", "1"])
def test_hopper_runs_either_kernel(op, oracle, draw, asked, device, launches, monkeypatch, assert_matches):
    monkeypatch.setenv("PRIMUS_HOPPER_KERNELS", asked)
    assert_matches(op, oracle, *draw(device, torch.bfloat16, 1, 200, 2, 4, 128, 128))
    assert ("recurrence_forward_hopper" in launches) == (asked == "1" and chip_at(device).arch == "sm_90")


@OPS
@pytest.mark.gpu
def test_tokens_that_write_nothing_have_gradients(op, oracle, draw, device, assert_matches):
    inputs = draw(device, torch.bfloat16, 1, 150, 2, 2, 64, 64)
    inputs[4 if op is delta else 1].detach()[:, ::3] = 0
    assert_matches(op, oracle, *inputs)


@OPS
@pytest.mark.gpu
def test_a_sequence_gives_the_same_bits_among_others(op, oracle, draw, device):
    """Its neighbours are NaN, and fill the chip several times over."""

    def differentiate(inputs, *starts):
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = op(*inputs, cu_seqlens=torch.tensor(starts, device=device))
        return [x for x in (out, *torch.autograd.grad(out, inputs, out.detach().cos())) if x.dim() > 1]

    inputs = [x.detach() for x in draw(device, torch.bfloat16, 1, 6000, 4, 16, 128, 128)]
    alone = differentiate([x[:, 2070:5001].clone() if x.dim() > 1 else x for x in inputs], 0, 2931)
    for x in inputs:
        if x.dim() > 1:
            x[:, :2070] = x[:, 5001:] = float("nan")
    for _ in range(20):
        packed = differentiate(inputs, 0, 900, 2070, 5001, 5002, 6000)
        assert all(torch.equal(whole[:, 2070:5001], part) for whole, part in zip(packed, alone, strict=True))


@OPS
@pytest.mark.gpu
def test_unaligned_slices_change_no_bit(op, oracle, draw, device):
    def shifted(x):
        return F.pad(x.flatten(2), (1, 2))[..., 1:-2].view(x.shape) if x.dim() == 4 else x

    inputs = draw(device, torch.bfloat16, 2, 100, 2, 4, 64, 64)
    outputs = op(*inputs), op(*map(shifted, inputs))
    assert torch.equal(*outputs)
    assert all(map(torch.equal, *(torch.autograd.grad(out.sum(), inputs) for out in outputs)))


@pytest.mark.parametrize("dtype", [torch.float32, gpu(torch.bfloat16)], ids=str)
def test_strong_decay_does_not_overflow(dtype, impl, device, assert_matches):
    q, k, v, g, beta = delta_inputs(device, dtype, 1, 40, 1, 1, 8, 8)
    g = g.detach()
    g[:, 5::9] = -100
    # Running sums of g reach 400, where fp32 resolves 3e-5.
    tolerance = 1e-4 if dtype == torch.float32 else None
    inputs = q, k, v, g.requires_grad_(), beta
    assert_matches(partial(delta, impl=impl), delta_oracle, *inputs, tolerance=tolerance)


@pytest.mark.slow
def test_conventions_match_transformers(impl, device, assert_close):
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    inputs = delta_inputs(device, torch.float32, 2, 40, 2, 2, 16, 8)
    assert_close(delta(*inputs, impl=impl), inspect.unwrap(torch_recurrent_gated_delta_rule)(*inputs)[0])
    *inputs, D = mamba_inputs(device, torch.float32, 2, 40, 2, 4, 16, 8)
    assert_close(mamba2_scan(*inputs, D, impl=impl), inspect.unwrap(mamba2_chunk_scan)(*inputs, 16, D))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(1, 5, 2, 9)}, ValueError, r"q must have shape \[1, 5, 2, 8\]"),
        ({"k": torch.ones(1, 5, 2, 8).half()}, TypeError, "k must have dtype torch.float32"),
        ({"v": torch.ones(1, 5, 3, 8)}, ValueError, "3 heads of v are not a multiple of k's 2"),
        ({"g": torch.ones(1, 5)}, ValueError, r"g must have shape \[1, 5, 2\]"),
        ({"beta": torch.ones(1, 5, 2, device="meta")}, ValueError, "beta is on meta"),
        (dict.fromkeys("qk", torch.ones(1, 5, 2, 512)), ValueError, "1 to 256, not 512"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    good = dict.fromkeys("qkv", torch.ones(1, 5, 2, 8)) | dict.fromkeys(["g", "beta"], torch.ones(1, 5, 2))
    with pytest.raises(error, match=message):
        gated_delta_rule(**good | change)


def test_mamba_errors_use_its_own_names():
    x, dt, A, B, C, D = mamba_inputs("cpu", torch.float32, 1, 5, 1, 2, 8, 8)
    with pytest.raises(ValueError, match=r"mamba2_scan: A must have shape \[2\]"):
        mamba2_scan(x, dt, A[:1], B, C, D)
