from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from primus_kernels import causal_conv1d, gated_rms_norm, mamba2_mix, mamba2_scan

gpu = partial(pytest.param, marks=pytest.mark.gpu)


def oracle(projected, weight, A_log, dt_bias, D=None, bias=None, *, head_dim, state_dim, groups):
    """Token by token."""
    heads, channels = len(A_log), len(weight)
    z, xBC, dt = projected.split([heads * head_dim, channels, heads], -1)
    xBC = F.silu(F.conv1d(F.pad(xBC.mT, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=channels)).mT
    x, BC = xBC.split([heads * head_dim, 2 * groups * state_dim], -1)
    x, dt = x.unflatten(-1, (heads, head_dim)), F.softplus(dt + dt_bias)[..., None, None]
    B, C = BC.unflatten(-1, (2 * groups, state_dim)).repeat_interleave(heads // groups, 2).chunk(2, 2)
    state, outputs = 0, []
    for value, step, write, read in zip(*(each.unbind(1) for each in (x, dt, B, C)), strict=True):
        state = (
            state * (-A_log.exp()[:, None, None] * step).exp() + step * write[..., None] * value[:, :, None]
        )
        outputs.append((read[..., None] * state).sum(2))
    y = torch.stack(outputs, 1)
    return y if D is None else y + D[:, None] * x, z.unflatten(-1, (heads, head_dim))


def ours(projected, weight, A_log, dt_bias, D=None, bias=None, **options):
    return mamba2_mix(projected, weight, A_log, dt_bias, D, conv_bias=bias, **options)


def draw(device, dtype, batch, length, heads, width=4, *, head_dim, state_dim, groups):
    """Steps and decays of a trained model's size, so that the state lasts for many tokens."""
    channels = heads * head_dim + 2 * groups * state_dim
    shapes = [(batch, length, channels + heads * (head_dim + 1)), (channels, width), *[heads] * 3, channels]
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    inputs[1] /= 2
    inputs[3] -= 3
    return [x.requires_grad_() for x in inputs]


@pytest.mark.parametrize(
    ("dtype", "batch", "length", "heads", "head_dim", "groups", "state_dim", "width"),
    [
        (torch.float32, 2, 5, 6, 90, 3, 100, 4),
        (torch.float32, 1, 11, 8, 8, 1, 8, 3),
        gpu(torch.float32, 2, 300, 32, 64, 1, 128, 4),
        gpu(torch.float32, 3, 259, 15, 80, 5, 96, 2),
    ],
)
def test_matches_the_unfused_layer(
    dtype, batch, length, heads, head_dim, groups, state_dim, width, impl, device, assert_matches
):
    sizes = {"head_dim": head_dim, "state_dim": state_dim, "groups": groups}
    inputs = draw(device, dtype, batch, length, heads, width, **sizes)
    assert_matches(partial(ours, **sizes, impl=impl), partial(oracle, **sizes), *inputs)


@pytest.mark.parametrize(
    ("dtype", "length", "heads", "head_dim", "state_dim"),
    [
        (torch.float16, 5, 2, 8, 8),
        gpu(torch.bfloat16, 1000, 32, 64, 128),
        gpu(torch.float16, 259, 24, 64, 128),
    ],
)
def test_16_bits_match_the_separate_ops(dtype, length, heads, head_dim, state_dim, device, assert_close):
    """Both round at the same places, so the scan's own error, which test_recurrence.py bounds, cancels."""
    sizes, inner = {"head_dim": head_dim, "state_dim": state_dim, "groups": 1}, heads * head_dim
    inputs = projected, weight, A_log, dt_bias, D, bias = draw(device, dtype, 2, length, heads, **sizes)
    z, xBC, dt = projected.split([inner, len(weight), heads], -1)
    x, B, C = causal_conv1d(xBC, weight, bias, impl="triton").split([inner, state_dim, state_dim], -1)
    x, z = x.unflatten(-1, (heads, head_dim)), z.unflatten(-1, (heads, head_dim))
    dt, A = F.softplus(dt.float() + dt_bias), -A_log.float().exp()
    separate = mamba2_scan(x, dt, A, B[:, :, None], C[:, :, None], D, impl="triton"), z
    fused, upstream = ours(*inputs, **sizes, impl="triton"), [torch.randn_like(z) for _ in range(2)]
    results = [(*outputs, *torch.autograd.grad(outputs, inputs, upstream)) for outputs in (fused, separate)]
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("lengths", [[1, 0, 2, 67], gpu([1, 0, 2, 128, 129, 300, 3, 0])], ids=str)
def test_nothing_crosses_a_boundary(lengths, impl, device, assert_matches):
    sizes = {"head_dim": 8, "state_dim": 4, "groups": 1}
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], device=device, dtype=torch.int32)

    def one_by_one(x, *parameters):
        results = [oracle(part, *parameters, **sizes) for part in x.split(lengths, 1) if part.numel()]
        return [torch.cat(parts, 1) for parts in zip(*results, strict=True)]

    without_skip_or_bias = draw(device, torch.float32, 1, sum(lengths), 2, **sizes)[:4]
    assert_matches(
        partial(ours, **sizes, cu_seqlens=cu_seqlens, impl=impl), one_by_one, *without_skip_or_bias
    )


def test_a_sequence_first_mixer_copies_no_activation(device):
    sizes = {"head_dim": 8, "state_dim": 4, "groups": 1}
    projected, *parameters = draw(device, torch.float32, 3, 2, 2, **sizes)
    gain, upstream = torch.ones(16, device=device), torch.ones(3, 2, 16, device=device)
    copies = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "aten" and not op.is_view:
                copies.append(op)
            elif op is torch.ops.primus_kernels.recurrence_backward.default:
                assert args[0].is_contiguous()
            return op(*args, **(kwargs or {}))

    with Copies():
        y, gate = ours(projected.transpose(0, 1), *parameters[:3], **sizes, impl="triton")
        y, gate = y.transpose(0, 1), gate.transpose(0, 1)
        out = gated_rms_norm(y, gate, gain, gate_first=True, group_size=16, impl="triton")
        (grad,) = torch.autograd.grad(out, projected, upstream)
    assert copies == []
    assert grad.is_contiguous()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "A_log has 2 heads, which is not a multiple of groups=3"),
        ({"state_dim": 300}, "state_dim must be 1 to 256, not 300"),
        ({"head_dim": 4}, r"zxbcdt must have shape \[batch, length, 26\], not \[1, 3, 42\]"),
        ({"D": torch.ones(3)}, r"D must have shape \[2\]"),
    ],
)
def test_bad_input_is_refused(change, message):
    sizes = {"head_dim": 8, "state_dim": 4, "groups": 1}
    with pytest.raises(ValueError, match=f"mamba2_mix: {message}"):
        ours(*draw("cpu", torch.float32, 1, 3, 2, **sizes)[:4], **sizes | change)
