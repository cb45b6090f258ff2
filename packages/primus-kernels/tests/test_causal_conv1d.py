from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from primus_kernels import causal_conv1d


def oracle(x, weight, bias=None):
    padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=x.shape[2])).mT


def leaves(device, dtype, *shapes):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "width", "dtype"),
    [
        ((2, 5, 771), 4, torch.float32),
        ((1, 66, 24), 3, torch.bfloat16),
        ((1, 1, 8), 2, torch.float16),
        ((1, 4, 8), 1, torch.float32),
    ],
)
def test_matches_conv1d(shape, width, dtype, impl, device, assert_matches):
    inputs = leaves(device, dtype, shape, (shape[2], width), shape[2])
    assert_matches(lambda *inputs: causal_conv1d(*inputs, impl=impl), oracle, *inputs)


def test_nothing_crosses_a_boundary(impl, device, assert_matches):
    lengths = [0, 1, 2, 0, 65, 3, 0]
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], device=device)
    assert_matches(
        lambda x, weight: causal_conv1d(x, weight, cu_seqlens=cu_seqlens, impl=impl),
        lambda x, weight: torch.cat(
            [oracle(part, weight) for part in x.split(lengths, 1) if part.numel()], 1
        ),
        *leaves(device, torch.float32, (1, sum(lengths), 16), (16, 4)),
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(5, 8)}, ValueError, r"x must have shape \[batch, length, channels\]"),
        ({"x": torch.ones(1, 5, 8).long()}, TypeError, "x must have dtype"),
        ({"weight": torch.ones(8, 1, 4)}, ValueError, r"weight must have shape \[8, width\]"),
        ({"weight": torch.ones(8, 5)}, ValueError, "width of 1 to 4, not 5"),
        ({"bias": torch.ones(7)}, ValueError, r"bias must have shape \[8\]"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias is on meta"),
        ({"cu_seqlens": torch.tensor([0.0, 5.0])}, TypeError, "cu_seqlens must have dtype"),
        ({"cu_seqlens": torch.tensor([5])}, ValueError, r"cu_seqlens must have shape \[sequences \+ 1\]"),
        ({"x": torch.ones(2, 5, 8), "cu_seqlens": torch.tensor([0, 10])}, ValueError, "one batch row, not 2"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d(**{"x": torch.ones(1, 5, 8), "weight": torch.ones(8, 4)} | change)
