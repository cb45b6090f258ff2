import pytest
import torch

from primus_kernels import linear_cross_entropy_into, linear_log_probs


def draw(device, vocabulary, dtype):
    hidden, weight = (
        torch.randn(rows, 16, device=device).to(dtype).requires_grad_() for rows in (7, vocabulary)
    )
    return hidden, weight, torch.tensor([0, 5, -100, 580, 511, 512, 3], device=device)


def capped(hidden, weight):
    return 3 * (hidden @ weight[:590].T / 3).tanh()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_log_probs_match_fp64(dtype, tolerance, impl, device, assert_matches):
    hidden, weight, target = draw(device, 600, dtype)
    assert_matches(
        lambda *inputs: linear_log_probs(*inputs, target, softcap=3.0, vocab_size=590, impl=impl),
        lambda *inputs: -torch.nn.functional.cross_entropy(capped(*inputs), target, reduction="none"),
        *(hidden, weight),
        tolerance=tolerance,
    )


def test_the_z_loss_is_that_of_the_capped_logits(impl, device, assert_close):
    hidden, weight, target = draw(device, 590, torch.float32)
    logits, buffer = capped(hidden, weight), torch.zeros_like(weight)
    loss = torch.nn.functional.cross_entropy(logits, target, reduction="sum")
    (loss + 0.1 * logits[target >= 0].logsumexp(1).square().sum()).backward()
    total, dhidden = linear_cross_entropy_into(
        hidden, weight, target, buffer, softcap=3, z_loss=0.1, impl=impl
    )
    for actual, expected in ((total, loss), (dhidden, hidden.grad), (buffer, weight.grad)):
        assert_close(actual, expected)
