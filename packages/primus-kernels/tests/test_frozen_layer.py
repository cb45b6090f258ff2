"""The matmuls of a teacher's layer against fp64. test_frozen_layer_emulated.py runs these without a GPU."""

import pytest
import torch
from harness.fp8 import rounded_to_e4m3
from torch.nn.functional import rms_norm, silu

from primus_kernels._frozen_layer.fp8 import Fp8Weight
from primus_kernels._frozen_layer.hopper import Residual, has_kernel, rotation_table

EPS = 0.05
# The emulator has only fp16, and is slow.
DTYPE, LARGE = (torch.bfloat16, [(9001, 3072)]) if torch.cuda.is_available() else (torch.float16, [])
pytestmark = pytest.mark.gpu


@pytest.fixture
def draw(device):
    """Rows of unequal sizes, so that no row's scale can stand in for another's."""
    if not has_kernel(device, DTYPE, 8, 8, 64):
        pytest.skip("needs Hopper")

    def drawn(rows, width, size=None):
        size = torch.rand(rows, 1) * 3 if size is None else size
        return (torch.randn(rows, width) * size).to(device, DTYPE)

    return drawn


@pytest.fixture(params=[(1, 72), (300, 1096), *LARGE], ids=str)
def shape(request, fp8):
    rows, width = request.param
    return rows, width + width % 16 * fp8


@pytest.fixture(params=[False, True], ids=["16-bit", "fp8"])
def fp8(request):
    return request.param


def held(weight, fp8):
    return Fp8Weight.of(weight) if fp8 else weight


def exact_linear(x, weight, fp8):
    return rounded_to_e4m3(x, -1) @ rounded_to_e4m3(weight).T if fp8 else x.double() @ weight.double().T


def normed_linear(x, weight, fp8):
    """The input is rounded before its norm."""
    return exact_linear(x, weight, fp8) * (x.double().square().mean(1, keepdim=True) + EPS).rsqrt()


def normed(x):
    return rms_norm(x.double(), x.shape[-1:], eps=EPS)


def test_a_residual_add_and_the_next_block(draw, shape, fp8, assert_close):
    (rows, width), depth, ffn = shape, 1160 + 8 * fp8, 200 + 8 * fp8
    before, x, down, gate_up = (
        draw(rows, width),
        draw(rows, depth),
        draw(width, depth, depth**-0.5),
        draw(2 * ffn, width, width**-0.5),
    )
    stream = Residual(before.clone(), EPS)
    stream.add_linear(x, held(down, fp8))
    total = before.double() + exact_linear(x, down, fp8)
    assert_close(stream.values, total)
    gate, up = normed_linear(stream.values if fp8 else total, gate_up, fp8).chunk(2, 1)
    assert_close(stream.normed_swiglu(held(gate_up, fp8)), silu(gate) * up)


@pytest.mark.parametrize(("head_dim", "qk_norm"), [(64, False), (64, True), (128, False), (128, True)])
def test_rotated_heads(draw, shape, fp8, head_dim, qk_norm, device, assert_close):
    (rows, width), heads, kv_heads = shape, 5, 1
    x, weight = draw(rows, width), draw((heads + 2 * kv_heads) * head_dim, width, width**-0.5)
    gains = draw(2, head_dim, 1) if qk_norm else None
    positions = torch.randint(4096, (rows,), device=device)
    frequencies = 1e4 ** -torch.linspace(0, 1, head_dim // 2, device=device)
    found = Residual(x, EPS).normed_qkv(
        held(weight, fp8), rotation_table(positions, frequencies), heads, kv_heads, gains
    )

    *rotated, v = normed_linear(x, weight, fp8).view(rows, -1, head_dim).split([heads, kv_heads, kv_heads], 1)
    turn = (1j * positions[:, None, None] * frequencies.double()).exp()
    for number, each in enumerate(rotated):
        turned = torch.complex(*(normed(each) * gains[number] if qk_norm else each).chunk(2, -1)) * turn
        assert_close(found[number], torch.cat([turned.real, turned.imag], -1))
    assert_close(found[2], v)
