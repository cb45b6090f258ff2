from functools import partial

import pytest
import torch
from torch.nn.functional import conv1d, pad

from primus_kernels import gated_conv1d


def oracle(projected, weight):
    before, after, x = projected.permute(1, 2, 0).chunk(3, 1)
    mixed = conv1d(pad(before * x, (weight.size(1) - 1, 0)), weight[:, None], groups=len(weight))
    return (after * mixed).permute(2, 0, 1)


@pytest.mark.parametrize(("width", "dtype"), [(3, torch.float32), (1, torch.float32), (4, torch.bfloat16)])
def test_matches_fp64(width, dtype, impl, device, assert_matches):
    shapes = (37, 2, 3 * 70), (70, width)
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    assert_matches(partial(gated_conv1d, impl=impl), oracle, *inputs)


def test_packed_sequences_stay_apart(impl, device, assert_matches):
    sizes = [1, 33, 2, 32]
    offsets = torch.tensor([0, 1, 1, 34, 36, 68], device=device, dtype=torch.int32)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((68, 1, 24), (8, 3))]
    assert_matches(
        partial(gated_conv1d, cu_seqlens=offsets, impl=impl),
        lambda projected, weight: torch.cat([oracle(each, weight) for each in projected.split(sizes)]),
        *inputs,
    )
