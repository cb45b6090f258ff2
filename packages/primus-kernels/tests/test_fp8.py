import math
from functools import partial

import pytest
import torch
from torch.nn.functional import linear, silu

from primus_kernels import fp8_linear, fp8_swiglu_mlp
from primus_kernels._fp8 import cast
from primus_kernels._fp8.formats import formats
from primus_kernels._runtime.chips import Chip, chip_of

gpu = partial(pytest.param, marks=pytest.mark.gpu)
# Between promotions to fp32, a GPU's tensor cores add FP8 products in fewer bits.
TOLERANCE = 1e-3 if torch.cuda.is_available() else 1e-5


def rounded(x, role):
    """To the nearest value of the role's format, worked out in fp64."""
    dtype, top, step = formats(chip_of(x))[role]
    scale = 2.0 ** (math.ceil((math.frexp(x.abs().max().item())[1] - top) / step) * step)
    x, limits = x.double() / scale, torch.finfo(dtype)
    spacing = x.abs().clamp(min=limits.smallest_normal).log2().floor().exp2() * (
        1 / 4 if role == "gradient" else 1 / 8
    )
    return (x / spacing).round() * spacing * scale


class Oracle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = rounded(x, "input"), rounded(weight, "weight")
        return linear(*ctx.operands)

    @staticmethod
    def backward(ctx, dy):
        (x, weight), dy = ctx.operands, rounded(dy, "gradient")
        return dy @ weight, dy.flatten(0, -2).T @ x.flatten(0, -2)


def mlp(product, x, gate_up, down):
    gate, up = product(x, gate_up).chunk(2, -1)
    return product(silu(gate) * up, down)


def draw(device, *shapes, dtype=torch.float32, size=1.0):
    return [(torch.randn(shape, device=device, dtype=dtype) * size).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "tokens", "inputs", "outputs"),
    [
        (torch.float32, (2, 37), 80, 48),
        (torch.bfloat16, (1,), 16, 16),
        gpu(torch.bfloat16, (3, 1001), 1536, 2064),
    ],
    ids=str,
)
def test_linear_matches_fp64_on_the_rounded_operands(
    dtype, tokens, inputs, outputs, impl, device, assert_matches
):
    tensors = draw(device, (*tokens, inputs), (outputs, inputs), dtype=dtype)
    tolerance = TOLERANCE if dtype == torch.float32 else None
    assert_matches(partial(fp8_linear, impl=impl), Oracle.apply, *tensors, tolerance=tolerance)


@pytest.mark.parametrize("form", ["whole", "halves", "recompute"])
def test_the_mlp_matches_fp64_on_the_rounded_operands(form, impl, device, assert_matches):
    def ours(x, gate_up, down):
        gate_up = gate_up.chunk(2) if form == "halves" else gate_up
        return fp8_swiglu_mlp(x, gate_up, down, recompute=form == "recompute", impl=impl)

    # On a GPU the products' own error tips some values to the next FP8 number, which is 6% to 25% away.
    tolerance = 3e-2 if device.type == "cuda" else TOLERANCE
    tensors = draw(device, (21, 32), (160, 32), (32, 80), size=0.4)
    assert_matches(ours, partial(mlp, Oracle.apply), *tensors, tolerance=tolerance)


def test_the_mlp_stays_near_the_unrounded_one(impl, device, assert_matches):
    """Two and three bits of mantissa cost about 5% and 3% for each operand on the way."""
    tensors = draw(device, (32, 32), (64, 32), (32, 32), size=0.4)
    assert_matches(partial(fp8_swiglu_mlp, impl=impl), partial(mlp, linear), *tensors, tolerance=0.15)


def test_the_result_does_not_depend_on_earlier_calls(impl, device):
    x, weight = draw(device, (8, 16), (16, 16))
    first = fp8_linear(x, weight, impl=impl)
    for size in (1, 2.0**40, 2.0**-60, 1, 0, 1):
        assert torch.equal(fp8_linear(x * size, weight, impl=impl), first * size)


def test_the_next_call_starts_from_the_right_scale(device, monkeypatch):
    guesses = torch.zeros(1, 2, dtype=torch.int32, device=device).expand(2**16, 2)
    monkeypatch.setattr(cast, "_guesses", lambda device: guesses)
    x = torch.full((4, 16), 3e6, device=device)
    assert 2.0 ** guesses[0, 0].item() != (scale := cast.cast(x, "input", x, True).scale.item())
    assert guesses[0].tolist() == [math.log2(scale), 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_shows_and_is_forgotten(value, impl, device):
    x, weight = draw(device, (8, 16), (16, 16))
    before = fp8_linear(x, weight, impl=impl)
    assert (
        fp8_linear(x.index_fill(0, torch.tensor([3], device=device), value), weight, impl=impl).isnan().all()
    )
    assert torch.equal(fp8_linear(x, weight, impl=impl), before)


def test_weight_gradients_go_unrounded_into_the_given_buffers(impl, device, assert_close):
    x, gate_up, down = draw(device, (16, 16), (32, 16), (16, 16), dtype=torch.bfloat16)
    totals = [torch.ones_like(weight, dtype=torch.float32) for weight in (gate_up, down, down)]
    wide = [weight.detach().float().requires_grad_() for weight in (gate_up, down, down)]
    y = fp8_swiglu_mlp(x, gate_up, down, weight_grads=totals[:2], impl=impl)
    fp8_linear(y, down, weight_grad=totals[2], impl=impl).sum().backward()
    fp8_linear(fp8_swiglu_mlp(x, *wide[:2], impl=impl), wide[2], impl=impl).sum().backward()
    assert (gate_up.grad, down.grad) == (None, None)
    for total, weight in zip(totals, wide, strict=True):
        assert_close(total, weight.grad + 1)


def test_a_weight_cache_gives_the_same_bits_and_serves_until_it_is_cleared(impl, device):
    x, gate, up, down, last = draw(device, (16, 16), (32, 16), (32, 16), (16, 32), (48, 16))

    def run(cache):
        y = fp8_swiglu_mlp(x, (gate, up), down, weight_cache=cache, impl=impl)
        y = fp8_linear(y, last, weight_cache=cache, impl=impl)
        return y, *torch.autograd.grad(y.square().sum(), (x, gate, up, down, last))

    cache, before = {}, run(None)
    assert all(map(torch.equal, run(cache), before))
    last.data.neg_()
    assert all(map(torch.equal, run(cache), before))
    cache.clear()
    assert torch.equal(run(cache)[0], -before[0])


def test_a_weight_cache_notices_an_optimizers_step(impl, device):
    x, weight = draw(device, (16, 16), (32, 16))
    cache, optimizer = {}, torch.optim.SGD([weight], lr=1.0)
    for _ in range(2):
        y = fp8_linear(x, weight, weight_cache=cache, impl=impl)
        assert torch.equal(y, fp8_linear(x, weight, impl=impl))
        y.sum().backward()
        optimizer.step()
    assert len(cache) == 1


def test_a_weight_cache_must_be_a_dict_and_stay_out_of_compiled_code(device):
    x, weight = draw(device, (16, 16), (32, 16))
    with pytest.raises(TypeError, match="weight_cache must be a dict or None, not bool"):
        fp8_linear(x, weight, weight_cache=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"does not work under torch\.compile"):
        torch.compile(fp8_linear, backend="eager", fullgraph=True)(x, weight, weight_cache={})


def test_frozen_weights_keep_no_copy_of_the_input(impl, device):
    x, gate_up, down = draw(device, (16, 16), (32, 16), (16, 16))
    (expected,) = torch.autograd.grad(fp8_swiglu_mlp(x, gate_up, down, impl=impl).sum(), x)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fp8_swiglu_mlp(x, gate_up.detach(), down.detach(), impl=impl)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)
    assert sum(t.numel() for t in saved if t.element_size() == 1) == 0


def test_the_layouts_are_those_that_a_gpu_takes(impl, device, monkeypatch):
    """PyTorch takes any on a CPU."""
    products, product = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: products.append(a) or product(*a, **k))
    fp8_swiglu_mlp(*draw(device, (21, 32), (96, 32), (32, 48)), impl=impl).sum().backward()
    assert len(products) == 6
    for a, b, *_ in products:
        assert (a.stride(1), b.stride(0), a.shape[1] % 16, b.shape[1] % 16) == (1, 1, 0, 0)


def test_each_chip_gets_its_own_format_or_an_error():
    assert formats(Chip("amd", "gfx942", 64, 304))["input"].dtype == torch.float8_e4m3fnuz
    for chip in (
        Chip("amd", "gfx942", 64, 304),
        Chip("amd", "gfx950", 64, 256),
        Chip("nvidia", "sm_100", 32, 148),
    ):
        assert all(2**top <= torch.finfo(dtype).max for dtype, top, _ in formats(chip).values())
    for chip in (Chip("amd", "gfx90a", 64, 110), Chip("nvidia", "sm_80", 32, 108)):
        with pytest.raises(RuntimeError, match=f"this one is {chip.arch}"):
            formats(chip)


def test_bad_inputs_are_named():
    with pytest.raises(ValueError, match=r"multiples of 16, not \[24, 16\]"):
        fp8_linear(torch.ones(2, 16), torch.ones(24, 16))
    with pytest.raises(ValueError, match=r"gate_up_weight must have shape \[32, 16\], not \[16, 16\]"):
        fp8_swiglu_mlp(torch.ones(2, 16), torch.ones(16, 16), torch.ones(16, 16))
    with pytest.raises(ValueError, match=r"nothing may be empty"):
        fp8_linear(torch.ones(0, 16), torch.ones(16, 16))
