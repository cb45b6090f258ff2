"""A linear layer whose weight is held in FP8, against fp64 on operands that are rounded by the definition."""

import pytest
import torch
from harness.fp8 import rounded_to_e4m3

from primus_kernels._frozen_layer.fp8 import Fp8Weight, frozen_fp8_linear, has_e4m3
from primus_kernels._runtime import chips


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(48, 1040), (37, 21)])
def test_it_multiplies_the_rounded_operands(outputs, inputs, dtype, device, impl, assert_close):
    sizes = torch.tensor([1e-6, 1, 1e4])[:, None, None]
    x, weight = (
        (torch.randn(3, 5, inputs) * sizes).to(device, dtype),
        torch.randn(outputs, inputs).to(device, dtype),
    )
    held, exact = Fp8Weight.of(weight), rounded_to_e4m3(x, -1) @ rounded_to_e4m3(weight).T
    assert held.values.itemsize == 1
    for found, expected in zip(frozen_fp8_linear(x, held, impl), exact, strict=True):
        assert_close(found, expected)


def test_an_empty_or_a_broken_token_affects_no_other(device, impl):
    x, weight = torch.randn(3, 32, device=device), Fp8Weight.of(torch.randn(16, 32, device=device))
    x[0], x[1, 5] = 0, torch.inf
    y = frozen_fp8_linear(x, weight, impl)
    assert not y[0].any()
    assert y[1].isnan().all()
    torch.testing.assert_close(y[2:], frozen_fp8_linear(x[2:], weight, impl))


@pytest.mark.parametrize(
    ("vendor", "arch", "has"),
    [
        ("nvidia", "sm_80", False),
        ("nvidia", "sm_89", True),
        ("amd", "gfx942", False),
        ("amd", "gfx950", True),
    ],
)
def test_which_chips_have_the_format(vendor, arch, has, monkeypatch):
    monkeypatch.setattr(chips, "_describe", lambda device: chips.Chip(vendor, arch, 32, 2))
    assert has_e4m3(torch.device("cpu")) == has
