"""Runs the kernels on a GPU when there is one, and under Triton's interpreter otherwise."""

import os
import sys

import pytest
import torch
from harness.interpreter import speed_up

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU and os.environ.get("TRITON_INTERPRET") != "1":
    if "triton" in sys.modules:
        raise pytest.UsageError("Triton was imported before TRITON_INTERPRET=1 was set; export it and rerun")
    os.environ["TRITON_INTERPRET"] = "1"

# Errors are measured against fp64. Rounding to bf16 alone gives 2e-3, and twice that under the interpreter,
# which truncates.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def pytest_runtest_setup(item):
    if not HAS_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(autouse=True)
def _seeded_and_poisoned():
    """In deterministic mode `torch.empty` fills with NaN, so an element that no kernel writes shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True, scope="session")
def _quick_interpreter():
    speed_up()


@pytest.fixture(autouse=True, scope="session")
def _interpreter_rounds_to_fp8():
    """Its own conversion loses the carry when a mantissa rounds up, which can halve a value."""
    from triton.runtime import interpreter

    kinds, convert = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}, interpreter._convert_float

    def rounding(values, source, target, mode):
        if target.name not in kinds:
            return convert(values, source, target, mode)
        return torch.tensor(values).to(kinds[target.name]).view(torch.uint8).numpy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_convert_float", rounding)
        yield


@pytest.fixture
def launches(monkeypatch):
    """The names of this package's kernels that the test has launched so far."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    from primus_kernels._runtime.nvrtc import Kernel

    names, launch = [], Kernel.launch
    monkeypatch.setattr(
        Kernel, "launch", lambda kernel, *args: (names.append(kernel.name), launch(kernel, *args))
    )

    def recording(run):
        def wrapper(kernel, *args, **kwargs):
            if kernel.fn.__module__.startswith("primus_kernels"):
                names.append(kernel.fn.__name__)
            return run(kernel, *args, **kwargs)

        return wrapper

    for kind in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "run", recording(kind.run))
    return names


@pytest.fixture(params=["reference", "triton"])
def impl(request, launches):
    """Each implementation in turn. The test fails if the other one ran."""
    yield request.param
    assert bool(launches) == (request.param == "triton"), f"impl={request.param!r} launched {launches}"


@pytest.fixture
def assert_close():
    """Compare by relative error, over the whole tensor and at its worst element. NaN never passes."""

    def check(actual, expected, tolerance=None, name="result"):
        assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, expected {expected.shape}"
        if actual.numel() == 0:
            return
        tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
        expected = expected.detach().double()
        error = actual.detach().to(expected) - expected
        overall, worst = error.norm().item(), error.abs().max().item()
        assert overall <= tolerance * expected.norm().item(), f"{name}: error {overall / expected.norm():.2e}"
        assert worst <= 4 * tolerance * expected.abs().max().item(), f"{name}: an element is {worst:.2e} off"

    return check


@pytest.fixture
def assert_matches(assert_close):
    """Check `function` against `oracle` run in fp64: every output, and the gradient of every input that
    requires one. Also checks that neither the inputs nor the incoming gradients were written to."""

    def as_tuple(result):
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def check(function, oracle, *inputs, tolerance=None):
        exact = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
        before = [x.detach().clone() for x in inputs]
        outputs, expected = as_tuple(function(*inputs)), as_tuple(oracle(*exact))
        if tolerance is None:
            tolerance = max(TOLERANCE[x.dtype] for x in inputs if x.is_floating_point())
        for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
            assert_close(actual, wanted, tolerance, f"output {index}")
        upstream = [torch.randn_like(output) for output in outputs]
        before += [grad.clone() for grad in upstream]
        grads = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)
        upstream_exact = [grad.to(output.dtype) for grad, output in zip(upstream, expected, strict=True)]
        grads_exact = torch.autograd.grad(expected, [x for x in exact if x.requires_grad], upstream_exact)
        for index, (actual, wanted) in enumerate(zip(grads, grads_exact, strict=True)):
            assert_close(actual, wanted, tolerance, f"gradient {index}")
        for now, then in zip([*inputs, *upstream], before, strict=True):
            assert torch.equal(now, then), "an input or an incoming gradient was changed"

    return check
