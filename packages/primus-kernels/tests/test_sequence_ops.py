"""What the ops that mix along a sequence promise, beyond test_contract.py."""

import gc
import subprocess
import sys
from collections import Counter

import pytest
import torch

import primus_kernels as pk

DIM = 64 if torch.cuda.is_available() else 8


def conv(x, weight, bias, **options):
    return (pk.causal_conv1d(x, weight, bias, **options),)


def pre(x, weight, bias, A_log, dt_bias, **options):
    sizes = {"key_heads": 1, "key_dim": DIM, "value_dim": DIM}
    return pk.pre_gated_delta_rule(x, weight, A_log, dt_bias, conv_bias=bias, **sizes, **options)


def delta(q, k, v, g, beta, **options):
    return (pk.gated_delta_rule(q, k, v, g=-g, beta=beta, **options),)


def mamba(x, dt, A, B, C, D, **options):
    return (pk.mamba2_scan(x, dt, -A, B, C, D, **options),)


def mix(x, weight, bias, A_log, dt_bias, D, **options):
    return pk.mamba2_mix(x, weight, A_log, dt_bias, D, head_dim=DIM, state_dim=DIM, conv_bias=bias, **options)


def attend(q, k, v, sinks, **options):
    return (pk.attention(q, k, v, sinks=sinks, window=100, softcap=5.0, **options),)


# `...` stands for batch and length.
SHAPES = {
    conv: [(..., DIM), (DIM, 4), (DIM,)],
    pre: [(..., 6 * DIM + 4), (4 * DIM, 4), (4 * DIM,), (2,), (2,)],
    delta: [(..., 2, DIM), (..., 2, DIM), (..., 2, DIM), (..., 2), (..., 2)],
    mamba: [(..., 2, DIM), (..., 2), (2,), (..., 1, DIM), (..., 1, DIM), (2,)],
    mix: [(..., 6 * DIM + 2), (4 * DIM, 4), (4 * DIM,), (2,), (2,), (2,)],
    attend: [(..., 2, DIM), (..., 1, DIM), (..., 1, DIM), (2,)],
}
pytestmark = pytest.mark.parametrize("op", SHAPES)


def draw(op, device, batch, length, dtype=torch.float32):
    shapes = [(batch, length, *shape[1:]) if shape[0] is ... else shape for shape in SHAPES[op]]
    return [torch.rand(shape, device=device, dtype=dtype).mul_(DIM**-0.5) for shape in shapes]


def train(op, inputs, **options):
    """The outputs, then the gradients of their plain sum, which arrive with strides of 0."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = op(*inputs, **options)
    grads = torch.autograd.grad(sum(output.sum() for output in outputs), inputs)
    return [*(output.detach() for output in outputs), *grads]


def sequence_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() > 1 else x


def sliced(x):
    return torch.cat([x, x, x], 2).narrow(2, x.shape[2], x.shape[2]) if x.dim() > 2 else x


def every_other(x):
    return torch.stack([x, x], -1)[..., 0]


@pytest.mark.parametrize("arrange", [sequence_first, sliced, every_other])
def test_strides_change_nothing(op, arrange, device, assert_close):
    inputs = [x * 3 - 0.1 * (x.dim() == 4) for x in draw(op, device, 2, 3)]
    expected = train(op, inputs, impl="reference")
    for actual, wanted in zip(train(op, map(arrange, inputs), impl="triton"), expected, strict=True):
        assert_close(actual, wanted, 1e-4)


@pytest.mark.parametrize("size", [(0, 3), (1, 0)], ids=str)
@pytest.mark.parametrize("impl", ["reference", "triton"])
def test_no_tokens_give_empty_outputs_and_zero_gradients(op, size, impl, device):
    results = train(op, draw(op, device, *size), impl=impl)
    assert results[0].shape[:2] == size
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("offsets", [[1, 4], [0, 3], [0, 5], [0, 3, 2, 4]], ids=str)
@pytest.mark.parametrize("impl", ["reference", "triton"])
def test_bad_offsets_are_refused(op, offsets, impl):
    if impl == "triton" and torch.cuda.is_available():
        pytest.skip("a device-side assertion ends the process, so a GPU tests this in another one")
    with pytest.raises(RuntimeError, match="cu_seqlens must start at 0, never decrease and end at"):
        op(*draw(op, "cpu", 1, 4), cu_seqlens=torch.tensor(offsets), impl=impl)


@pytest.mark.nightly
def test_compiles_whole_for_any_length(op, impl, device, assert_close):
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    for length in (5, 7) if impl == "triton" else (5,):
        inputs = draw(op, device, 1, length)
        options = {"cu_seqlens": torch.tensor([0, 2, length], device=device), "impl": impl}
        for actual, wanted in zip(
            train(compiled, inputs, **options), train(op, inputs, **options), strict=True
        ):
            assert_close(actual, wanted, 1e-4)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_boundaries(op, device):
    inputs, cu_seqlens = (
        draw(op, device, 1, 500, torch.bfloat16),
        torch.tensor([0, 100, 500, 500], device=device),
    )
    train(op, inputs, cu_seqlens=cu_seqlens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = train(op, inputs, cu_seqlens=cu_seqlens)
    cu_seqlens.copy_(torch.tensor([0, 1, 333, 500]))
    inputs[0].mul_(2)
    expected = train(op, inputs, cu_seqlens=cu_seqlens)
    graph.replay()
    assert all(map(torch.equal, results, expected))


@pytest.mark.gpu
def test_a_new_length_compiles_nothing(op, device, monkeypatch):
    import triton

    def step(length, sequences):
        cu_seqlens = torch.linspace(0, length, sequences + 1, device=device).long()
        train(op, draw(op, device, 2, length, torch.bfloat16))
        train(op, draw(op, device, 1, length, torch.bfloat16), cu_seqlens=cu_seqlens)

    step(256, 2)
    compiled = Counter()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: compiled.update([fn.name]))
    for length, sequences in [(1, 1), (17, 16), (99, 3), (4096, 300)]:
        step(length, sequences)
    assert not compiled


@pytest.mark.gpu
def test_memory_is_linear_in_length(op, device):
    def peak(length):
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        # Autograd's own thread may let go of the inputs late, which would lower the next call's figure.
        with torch.autograd.set_multithreading_enabled(False):
            train(op, draw(op, device, 1, length, torch.bfloat16))
        return torch.cuda.max_memory_allocated() - before

    assert peak(2**18) <= 2.1 * peak(2**17)


@pytest.mark.gpu
@pytest.mark.nightly
def test_offsets_past_two_to_the_31(op, device):
    """The last of many packed sequences must come out as it does alone."""
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    torch.cuda.empty_cache()
    length = (2**31 // torch.Size(SHAPES[op][0][1:]).numel() // 4096 + 2) * 4096
    inputs = draw(op, device, 1, length, torch.bfloat16)
    whole = train(op, inputs, cu_seqlens=torch.arange(0, length + 1, 4096, device=device, dtype=torch.int32))
    alone = [x[:, -4096:].clone() if x.dim() > 2 else x for x in inputs]
    alone = train(op, alone, cu_seqlens=torch.tensor([0, 4096], device=device, dtype=torch.int32))
    pairs = [(long[:, -4096:], short) for long, short in zip(whole, alone, strict=True) if long.dim() > 2]
    assert len(pairs) >= 2
    assert all(torch.equal(*pair) for pair in pairs)


@pytest.mark.gpu
@pytest.mark.nightly
def test_bad_offsets_stop_a_gpu_with_their_cause(op):
    program = f"""
import runpy, torch
tests = runpy.run_path({__file__!r})
op = tests[{op.__name__!r}]
op(*tests["draw"](op, "cuda", 1, 500, torch.bfloat16), cu_seqlens=torch.tensor([0, 400, 300, 500]).cuda())
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "cu_seqlens must start at 0" in result.stdout + result.stderr
