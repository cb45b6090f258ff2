from functools import partial

import pytest
import torch
from torch.nn.functional import gelu

from primus_kernels import geglu, squared_relu

each = pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (geglu, lambda x: gelu(x.chunk(2, -1)[0], approximate="tanh") * x.chunk(2, -1)[1]),
        (squared_relu, lambda x: x.relu() ** 2),
    ],
    ids=["geglu", "squared_relu"],
)


@each
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 2, 1536), torch.float32), ((19, 300), torch.bfloat16), ((0, 8), torch.float32)]
)
def test_matches_fp64(function, oracle, shape, dtype, impl, device, assert_matches):
    x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    assert_matches(partial(function, impl=impl), oracle, x)


@each
@pytest.mark.filterwarnings("ignore:overflow")
def test_large_values_in_a_slice(function, oracle, impl, device, assert_matches):
    x = torch.tensor([[0, -200.0, 200.0, 1.0, 1.0]] * 2, device=device, requires_grad=True)
    assert_matches(lambda x: function(x[:, 1:], impl=impl), lambda x: oracle(x[:, 1:]), x)
