from functools import partial

import pytest
import torch
from torch.nn.functional import silu

from primus_kernels import swiglu


def oracle(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 5, 1536), torch.float32),
        ((19, 300), torch.bfloat16),
        ((2,), torch.float16),
        ((0, 8), torch.float32),
    ],
)
def test_matches_fp64(shape, dtype, impl, device, assert_matches):
    gate_up = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    assert_matches(partial(swiglu, impl=impl), oracle, gate_up)


@pytest.mark.parametrize("view", [lambda x: x.t(), lambda x: x[:, 4:20]], ids=["transposed", "sliced"])
def test_strided_input_and_a_broadcast_gradient(view, impl, device, assert_matches):
    x = torch.randn(6, 24, device=device, requires_grad=True)
    assert_matches(lambda x: swiglu(view(x), impl=impl).sum(), lambda x: oracle(view(x)).sum(), x)


@pytest.mark.filterwarnings("ignore:overflow")
def test_large_gates_stay_finite(impl, device, assert_matches):
    x = torch.tensor([-200.0, 200.0, 1.0, 1.0], device=device, requires_grad=True)
    assert_matches(partial(swiglu, impl=impl), oracle, x)


def test_an_odd_width_is_refused():
    with pytest.raises(ValueError, match="must be even, not 7"):
        swiglu(torch.ones(7))
