from functools import partial

import pytest
import torch
from harness.tiers import nightly
from torch.nn.functional import softplus

from primus_kernels import kimi_delta_attention

gpu = partial(pytest.param, marks=pytest.mark.gpu)


def oracle(q, k, v, a, b, A_log, dt_bias):
    """The paper's form: S = (I - β k k') Diag(decay) S + β k v'."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decay, beta = (-A_log.exp()[:, None] * softplus(a + dt_bias)).exp(), b.sigmoid()[..., None, None]
    eye = torch.eye(q.size(3), dtype=q.dtype, device=q.device)
    state, outputs = eye.new_zeros(q.size(3), v.size(3)), []
    for t in range(q.size(1)):
        key = k[:, t, :, :, None]
        state = (eye - beta[:, t] * key @ key.mT) @ (decay[:, t, :, :, None] * state)
        state = state + beta[:, t] * key @ v[:, t, :, None]
        outputs.append((q[:, t, :, None] @ state)[:, :, 0] * q.size(3) ** -0.5)
    return torch.stack(outputs, 1)


def draw(device, shape, dtype=torch.float32, bias=-4.0):
    """With a `bias` of -4 the state lasts for several chunks. With 4 a chunk's decay is far beyond fp32's range."""
    keys, values = shape[:4], (*shape[:3], shape[-1])
    shapes = keys, keys, values, keys, shape[:3], shape[2:3], shape[2:4]
    inputs = [torch.randn(each, device=device) for each in shapes]
    inputs[6] = 2 * inputs[6] + bias
    return [each.to(dtype).requires_grad_() for each in inputs]


@pytest.mark.parametrize(
    ("shape", "dtype", "bias", "tolerance"),
    [
        ((1, 70, 1, 12, 10), torch.float32, -4.0, 2e-5),
        nightly((2, 40, 2, 8, 40), torch.float32, 4.0, 1e-4),
        nightly((1, 70, 1, 16), torch.float16, -4.0, 3e-3),
        gpu((2, 300, 4, 128), torch.bfloat16, -4.0, 1.5e-2),
        gpu((1, 200, 3, 32, 64), torch.bfloat16, 4.0, 1.5e-2),
        gpu((1, 200, 3, 16), torch.bfloat16, -4.0, 1.5e-2),
        gpu((1, 100, 2, 128), torch.float32, -4.0, 2e-5),
    ],
)
def test_matches_fp64(shape, dtype, bias, tolerance, impl, device, assert_matches):
    inputs = draw(device, shape, dtype, bias)
    assert_matches(partial(kimi_delta_attention, impl=impl), oracle, *inputs, tolerance=tolerance)


@pytest.mark.slow
def test_packed_sequences_stay_apart(impl, device, assert_matches):
    offsets = torch.tensor([0, 1, 1, 35, 67], device=device, dtype=torch.int32)

    def apart(*inputs):
        pieces = zip(*(each.split([1, 34, 32], 1) for each in inputs[:5]), strict=True)
        return torch.cat([oracle(*piece, *inputs[5:]) for piece in pieces], 1)

    function = partial(kimi_delta_attention, cu_seqlens=offsets, impl=impl)
    assert_matches(function, apart, *draw(device, (1, 67, 1, 8)), tolerance=2e-5)


def test_a_head_that_is_too_wide_is_refused():
    with pytest.raises(ValueError, match="head sizes must be 1 to 128, not 256"):
        kimi_delta_attention(*draw("cpu", (1, 2, 1, 256)))
