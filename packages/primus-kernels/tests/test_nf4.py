import pytest
import torch
from harness.nf4 import rounded_to_nf4

from primus_kernels import nf4_dequantize, nf4_quantize
from primus_kernels._nf4 import op


@pytest.mark.parametrize(
    ("shape", "scale_every", "dtype"),
    [
        ((70, 128), 64, torch.float32),
        ((3, 5, 192), 64, torch.bfloat16),
        ((7, 48), 16, torch.float32),  # rows end inside blocks, and so does the tensor
        ((9, 6), 2, torch.float16),
    ],
)
def test_each_value_becomes_its_blocks_nearest_level(
    shape, scale_every, dtype, impl, device, assert_close, monkeypatch
):
    monkeypatch.setattr(op, "_BLOCKS_AT_ONCE", 4)
    weight = (torch.randn(shape, device=device) * torch.rand(*shape[:-1], 1, device=device)).to(dtype)
    packed, scales = nf4_quantize(weight, scale_every=scale_every)
    assert (packed.nbytes, scales.numel()) == (weight.numel() // 2, weight.numel() // scale_every)
    assert_close(nf4_dequantize(packed, scales, impl=impl), rounded_to_nf4(weight))


def test_zeros_and_each_blocks_largest_value_are_exact(impl, device):
    weight = torch.zeros(3, 64, device=device)
    weight[1, 5], weight[2, 0] = -3.0, 1e-20
    assert torch.equal(nf4_dequantize(*nf4_quantize(weight), impl=impl), weight)


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="divide the weight's width of 48, not 64"):
        nf4_quantize(torch.ones(4, 48))
    with pytest.raises(ValueError, match="a row has 1 scales for 128 values"):
        nf4_dequantize(torch.zeros(4, 64, dtype=torch.uint8), torch.ones(4, 1))
