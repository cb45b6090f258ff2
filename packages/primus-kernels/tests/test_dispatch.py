import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from primus_kernels import Choice, attention, choices, mamba2_scan, swiglu
from primus_kernels._runtime import dispatch
from primus_kernels._runtime.chips import Chip


@pytest.fixture(autouse=True)
def _no_picks_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_picks", {})


def test_auto_picks_the_reference_on_a_cpu_even_under_the_interpreter(monkeypatch):
    monkeypatch.setattr(dispatch, "INTERPRETED", True)
    for _ in range(2):
        assert not dispatch.use_triton("op", "auto", torch.empty(1))
    assert choices() == [Choice("op", "reference", "the input is on device 'cpu', and Triton needs a GPU")]


def test_triton_on_a_cpu_raises_without_the_interpreter(monkeypatch):
    monkeypatch.setattr(dispatch, "INTERPRETED", False)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        dispatch.use_triton("op", "triton", torch.empty(1))
    assert choices() == []


def test_an_unknown_impl_is_refused():
    with pytest.raises(ValueError, match="not 'fast'"):
        dispatch.use_triton("op", "fast", torch.empty(1))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setattr(dispatch, "INTERPRETED", False)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"C compiler.*no-such-compiler"):
        dispatch._pick("op", "auto", "cuda")


def test_missing_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(dispatch, "INTERPRETED", False)
    monkeypatch.setattr(dispatch.sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    monkeypatch.setenv("CC", "sh")
    for name in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(RuntimeError, match=r"Python\.h is missing"):
        dispatch._pick("op", "auto", "cuda")


def test_a_pick_made_while_compiling_is_recorded_and_does_not_recompile():
    def function(x):
        return x + 1 if dispatch.use_triton("op", "reference", x) else x - 1

    compiled = torch.compile(function, fullgraph=True, backend="eager")
    assert compiled(torch.zeros(1)).item() == -1
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(torch.zeros(1))
    assert [choice.op for choice in choices()] == ["op"]


def test_settings_go_from_architecture_to_vendor_to_default():
    settings = {"gfx950": 1, "amd": 2, "default": 3}
    chips = [Chip("amd", "gfx950", 64, 256), Chip("amd", "gfx942", 64, 304), Chip("nvidia", "sm_90", 32, 132)]
    assert [chip.select(settings) for chip in chips] == [1, 2, 3]
    assert [chip.warps(2**20) * chip.warp_size for chip in chips] == [1024] * 3


def test_fake_tensors_reach_the_registered_op_and_launch_nothing(device, launches):
    with FakeTensorMode():
        y = swiglu(torch.empty(3, 8, device=device, requires_grad=True), impl="triton")
    assert (y.shape, y.requires_grad, launches) == ((3, 4), True, [])


def test_a_tensor_subclass_reaches_the_registered_op(device, assert_close):
    x = torch.randn(2, 3, 8, device=device)
    y = swiglu(TwoTensor(x[0].clone(), x[1].clone()), impl="triton")
    assert_close(torch.stack([y.a, y.b]), swiglu(x, impl="reference"))


def test_a_registered_op_checks_what_skipped_the_public_function(device):
    x = torch.ones(1, 3, 8, device=device)
    with pytest.raises(ValueError, match=r"weight must have shape \[8, width\]"):
        torch.ops.primus_kernels.causal_conv1d(x, x.new_ones(5, 4), None, None)


def test_torch_func_is_refused_with_pytorchs_own_reason(device):
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda x: swiglu(x, impl="triton").sum())(torch.ones(3, 8, device=device))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_the_interpreters_wrong_bf16_products_are_not_silent():
    q = torch.randn(1, 4, 1, 16, dtype=torch.bfloat16)
    with pytest.warns(RuntimeWarning, match="cannot multiply bf16"):
        attention(q, q, q, impl="triton")
    with pytest.warns(RuntimeWarning, match="cannot multiply bf16"):
        mamba2_scan(q, torch.ones(1, 4, 1), -torch.ones(1), q, q, impl="triton")
