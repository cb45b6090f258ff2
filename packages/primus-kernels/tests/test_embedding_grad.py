import pytest
import torch

from primus_kernels import accumulate_embedding_grad


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 520), (torch.bfloat16, 24)], ids=str)
def test_adds_repeated_ids_without_rounding(dtype, width, impl, device, assert_close):
    ids = torch.tensor([[9] * 17 + [0, 4], [4, 7] + [0] * 7 + [9] * 10], device=device, dtype=torch.int32)
    grad_output = torch.randn(19, 2, width, device=device, dtype=dtype).transpose(0, 1)
    total = torch.randn(10, width, device=device)
    hits = torch.nn.functional.one_hot(ids.long(), 10).double()
    expected = total.double() + torch.einsum("btv,btw->vw", hits, grad_output.double())
    accumulate_embedding_grad(total, grad_output, ids, impl=impl)
    assert_close(total, expected)


def test_bad_inputs_are_named():
    with pytest.raises(ValueError, match="id 3 is not in the vocabulary of 3"):
        accumulate_embedding_grad(torch.ones(3, 4), torch.ones(2, 4), torch.tensor([0, 3]))
    with pytest.raises(ValueError, match=r"ids must have shape \[2\], not \[1\]"):
        accumulate_embedding_grad(torch.ones(3, 4), torch.ones(2, 4), torch.tensor([0]))
