"""What every op promises, checked on each example call in calls/."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

FILES = sorted(Path(__file__).with_name("calls").glob("*.py"))
CALLS = {name: build for file in FILES for name, build in runpy.run_path(str(file))["CALLS"].items()}


@pytest.fixture(params=CALLS)
def call(request, device):
    on_gpu = device.type == "cuda"
    return CALLS[request.param](device, 200 if on_gpu else 3, on_gpu)


def forward_and_backward(function, inputs):
    outputs = [y for y in tree_leaves(function(*inputs)) if torch.is_tensor(y)]
    attached = [y for y in outputs if y.requires_grad]
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    grads = torch.autograd.grad(attached, leaves, [y.detach().cos() for y in attached]) if attached else []
    return [y.detach() for y in outputs] + list(grads)


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "primus_kernels":
            has_backward = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Autograd)

            def copy(x):
                return x.detach().clone().requires_grad_(x.requires_grad and has_backward)

            self.calls.setdefault(op, tree_map_only(torch.Tensor, copy, (args, kwargs)))
        return op(*args, **(kwargs or {}))


@pytest.mark.nightly
def test_opcheck(call):
    with OpRecorder() as recorder:
        forward_and_backward(*call)
    assert recorder.calls
    for op, (args, kwargs) in recorder.calls.items():
        torch.library.opcheck(op, args, kwargs)


def test_compiles_to_one_graph(call, device, assert_close):
    function, inputs = call
    torch.compiler.reset()
    compiled = torch.compile(
        function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    results = forward_and_backward(compiled, inputs), forward_and_backward(function, inputs)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, None if actual.is_floating_point() else 0)


@pytest.mark.gpu
def test_gives_the_same_bits_100_times(call):
    first = forward_and_backward(*call)
    for _ in range(99):
        assert all(map(torch.equal, forward_and_backward(*call), first))


@pytest.mark.gpu
def test_replays_in_a_cuda_graph(call):
    """Capture also fails on any wait for the host."""
    function, inputs = call
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward_and_backward(function, inputs)
    with torch.cuda.graph(graph, stream=stream):
        captured = forward_and_backward(function, inputs)
    for x in inputs:
        if torch.is_tensor(x) and x.is_floating_point():
            x.detach().mul_(0.5)
    graph.replay()
    assert all(map(torch.equal, captured, forward_and_backward(function, inputs)))
