import pytest
import torch

from primus_kernels import accumulate_weight_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [0, 37])
def test_adds_without_rounding_to_the_operands_dtype(tokens, dtype, device, assert_close):
    grad_output = torch.randn(tokens, 2, 24, device=device, dtype=dtype).transpose(0, 1)
    x = torch.randn(2, tokens, 40, device=device, dtype=dtype, requires_grad=True)
    total = torch.randn(1000, device=device)[8:968].view(24, 40)  # as in a trainer's flat buffer
    expected = total.double() + torch.einsum("bto,bti->oi", grad_output.double(), x.double())
    accumulate_weight_grad(total, grad_output, x)
    assert_close(total, expected)
    assert not total.requires_grad


def test_bad_inputs_are_named():
    with pytest.raises(ValueError, match=r"weight_grad must have shape \[3, 4\], not \[4, 3\]"):
        accumulate_weight_grad(torch.ones(4, 3), torch.ones(2, 3), torch.ones(2, 4))
    with pytest.raises(TypeError, match=r"weight_grad must have dtype torch\.float32"):
        accumulate_weight_grad(torch.ones(3, 4).half(), torch.ones(2, 3), torch.ones(2, 4))
