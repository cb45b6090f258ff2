"""Replays the decoder's forward and backward from CUDA graphs, where launching its kernels would take longer than
running them. The embedding and the loss stay outside these graphs."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, NamedTuple

import torch
from megatron.core.utils import ensure_params_ready, unwrap_model
from torch import Tensor

from primus_core.training import Run
from primus_kernels import has_fp8_experts
from primus_kernels.layers import expert_grad_batches
from primus_kernels.layers.micro_batch import MicroBatch, Spans
from primus_megatron.config.graphs import obstacle, wants_graphs
from primus_megatron.model.graph_capture import Capture
from primus_megatron.model.host import MegatronHost
from primus_megatron.model.layer import WithMicroBatch
from primus_megatron.model.loss_graph import GraphedLoss

_FEWEST_SEQUENCES = 16
_SMALL_GRADIENT = 2**18  # elements, which take less time to add than a kernel takes to start


def use_graphs(run: Run, model: Any) -> Capture | None:
    """`model` is a rank's only stage, in Megatron's wrappers."""
    stage, rows = unwrap_model(model), run.plan.layout.micro_batch_size
    if stage.host.device.type != "cuda" or not wants_graphs(run.experiment, rows):
        return None
    if found := obstacle(run.experiment, rows) or _obstacle_to_experts(run, stage.host):
        run.kernel("layers", "eager", f"CUDA graphs do not capture {found}")
        return None
    run.kernel("layers", "cuda-graphs", "they are so small that Python would be the limit")
    capture = Capture()
    stage.decoder.forward = (
        GraphedStep(model, stage, capture, run.plan.layout.micro_batches)
        if run.experiment.model.moe
        else GraphedDecoder(model, stage, capture)
    )
    stage.host.loss_into = GraphedLoss(capture, rows * run.experiment.data.seq_length)
    return capture


def _obstacle_to_experts(run: Run, host: MegatronHost) -> str | None:
    """What the experiment alone does not tell."""
    model = run.experiment.model
    if not model.moe:
        return None
    if run.plan.layout.world_size > 1:
        return "experts on several ranks"
    sizes = model.moe.latent_size or model.hidden_size, model.moe.ffn_hidden_size
    # PyTorch's grouped GEMM may wait for the GPU.
    return None if has_fp8_experts(host.device, host.dtype, *sizes) else "experts without Hopper's kernels"


class _StaticBatch:
    """What the layers read of a `MicroBatch`, at fixed addresses. Empty sequences fill up the packed ones."""

    trained = None  # the last layer then takes every token
    repeats = None  # and a pair's prompt runs twice
    owners = None  # experts are captured only on whole rows
    deepstack = None  # a micro-batch that has any is not replayed

    def __init__(self, batch: MicroBatch, sequences: int, earlier: "_StaticBatch | None") -> None:
        """The inputs must exist before a capture. A first pass asks for them, or else `earlier` names them."""
        self._batch, self._sequences, self.packed = batch, sequences, batch.packed
        self._inputs: dict[str | int | None, Tensor] = {}
        for name in earlier._inputs if earlier else ():
            self._input(name)

    @property
    def positions(self) -> Tensor:
        return self._input("positions")

    @property
    def sample_lengths(self) -> Tensor:
        return self._input("sample_lengths")

    @property
    def offsets(self) -> Tensor | None:
        return self._input(None) if self.packed else None

    def spans(self, chunk: int | None = None) -> Spans:
        """The sizes are only bounds, so splitting by them fails."""
        offsets, longest = self._input(chunk), self._batch.spans(chunk).longest
        return Spans([self._batch.tokens.numel()] * (len(offsets) - 1), offsets, longest)

    def load(self, batch: MicroBatch) -> None:
        for name, tensor in self._inputs.items():
            tensor.copy_(self._read(batch, name))

    def _input(self, name: str | int | None) -> Tensor:
        if name not in self._inputs:
            self._inputs[name] = self._read(self._batch, name).clone()
        return self._inputs[name]

    def _read(self, batch: MicroBatch, name: str | int | None) -> Tensor:
        """An attribute, or the offsets for a size of chunks."""
        if isinstance(name, str):
            return getattr(batch, name)
        offsets, tokens = batch.spans(name).offsets, batch.tokens.numel()
        count = 1 + self._sequences + (tokens // name if name else 0)
        return torch.nn.functional.pad(offsets, (0, count - len(offsets)), value=tokens)


class _Graphs:
    """One pair. The backward adds the parameters' gradients to their buffers itself."""

    def __init__(
        self,
        layers: Callable[..., Tensor],
        host: MegatronHost,
        x: Tensor,
        batch: _StaticBatch,
        capture: Capture,
        pool: Any,
        first: bool,
    ) -> None:
        self.x, self.batch = x.detach().clone().requires_grad_(), batch
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # With no gradient coming in, the pass that compiles the kernels adds nothing to the buffers.
        self.upstream = torch.zeros_like(x)

        def run_forward() -> Tensor:
            return layers(self.x, None, packed_seq_params=WithMicroBatch(batch=batch))

        capture.stream.wait_stream(torch.cuda.current_stream())
        with host.capturing() as aliases:
            if first:  # later on the pool holds the memory that this would need
                with torch.cuda.stream(capture.stream):
                    _backward(run_forward(), self.x, self.upstream, aliases)
            with capture.counting(pool):
                with capture.into(self.forward, pool):
                    y = run_forward()
                with capture.into(self.backward, pool):
                    self.for_x = _backward(y, self.x, self.upstream, aliases)
        self.y, self.trained = y.detach(), [parameter for parameter in aliases if parameter.requires_grad]


def _backward(y: Tensor, x: Tensor, upstream: Tensor, aliases: dict[Tensor, Tensor]) -> Tensor:
    """Returns the gradient of `x`."""
    trained = {parameter: alias for parameter, alias in aliases.items() if alias.requires_grad}
    for_x, *grads = torch.autograd.grad(y, [x, *trained.values()], upstream, allow_unused=True)
    _accumulate(zip(trained, grads, strict=True))
    return for_x


def _accumulate(gradients: Iterable[tuple[Any, Tensor | None]]) -> None:
    """Adds each to its parameter's buffer. `_foreach_add_` takes one launch only for dense tensors of one dtype."""
    alike: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for parameter, grad in gradients:
        if grad is not None and grad.numel() <= _SMALL_GRADIENT:
            alike.setdefault(grad.shape, []).append((parameter.main_grad, grad))
        elif grad is not None:
            parameter.main_grad.add_(grad)
    for pairs in alike.values():
        buffers, grads = zip(*pairs, strict=True)
        torch._foreach_add_(buffers, torch.stack(grads).to(buffers[0].dtype).unbind())


class GraphedDecoder:
    def __init__(self, model: Any, stage: Any, capture: Capture) -> None:
        self._model, self._host, self._layers = model, stage.host, stage.decoder.forward
        # All graphs share their memory, since only one micro-batch is under way.
        self._capture, self._pool = capture, torch.cuda.graph_pool_handle()
        self._graphs: dict[Any, _Graphs] = {}
        self._parameters = list(stage.parameters())

    def __call__(self, hidden_states: Tensor, *, packed_seq_params: WithMicroBatch, **options: Any) -> Tensor:
        if not torch.is_grad_enabled() or packed_seq_params.batch.deepstack:
            return self._layers(hidden_states, packed_seq_params=packed_seq_params, **options)
        if self._model.ddp_config.overlap_param_gather:
            ensure_params_ready(self._parameters)
        return self._train(hidden_states, packed_seq_params.batch)

    def _train(self, x: Tensor, batch: MicroBatch) -> Tensor:
        sequences = _FEWEST_SEQUENCES
        while batch.packed and sequences < len(batch.spans().sizes):
            sequences *= 4
        key = x.shape, batch.positions.shape, sequences, batch.packed and batch.spans().longest
        if key not in self._graphs:
            earlier = next((each.batch for each in self._graphs.values()), None)
            static = _StaticBatch(batch, sequences, earlier)
            self._graphs[key] = _Graphs(
                self._layers, self._host, x, static, self._capture, self._pool, not self._graphs
            )
        self._graphs[key].batch.load(batch)
        return _Replay.apply(x, self._graphs[key], self._start_reduction)

    def _start_reduction(self, trained: list[Tensor]) -> None:
        """What Megatron's hook on each parameter would do."""
        model = self._model
        if model.ddp_config.overlap_grad_reduce:
            for parameter in trained:
                model.param_to_bucket_group[parameter].register_grad_ready(parameter, model.force_all_reduce)


class _MicroBatchGraphs(NamedTuple):
    """As `_Graphs`. A step's pairs share the four tensors."""

    x: Tensor
    y: Tensor
    upstream: Tensor
    for_x: Tensor
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    trained: list[Tensor]
    loads: list[Any]
    """What each router saw."""


class GraphedStep(GraphedDecoder):
    """With experts, each micro-batch of a step has its own pair, since it uses what earlier ones left: the FP8
    weights, and the operands of batched gradients. The pairs share a pool, and are replayed in the order of capture.
    """

    def __init__(self, model: Any, stage: Any, capture: Capture, micro_batches: int) -> None:
        super().__init__(model, stage, capture)
        # The first step is eager, also after a resume, and must give the bits that a replay would.
        stage.host.calls_modules = False
        self._routers = [layer.router for layer in stage.decoder.layers if layer.router]
        self._micro_batches, self._calls = micro_batches, count()
        self._pairs: list[_MicroBatchGraphs] = []

    def _train(self, x: Tensor, batch: MicroBatch) -> Tensor:
        step, number = divmod(next(self._calls), self._micro_batches)
        # A real step compiles the kernels. A dry run would add the gradient of the balance loss.
        if step == 0:
            self._batch = _StaticBatch(batch, 0, None)
            return self._run_layers(x)
        if not self._pairs:
            self._capture_step(x)
        pair = self._pairs[number]
        self._batch.load(batch)
        for router, load in zip(self._routers, pair.loads, strict=True):
            router.loads[batch] = load
        return _Replay.apply(x, pair, self._start_reduction)

    def _run_layers(self, x: Tensor) -> Tensor:
        return self._layers(x, None, packed_seq_params=WithMicroBatch(batch=self._batch))

    def _capture_step(self, like: Tensor) -> None:
        x, y, upstream, for_x = (torch.empty_like(like) for _ in range(4))
        x.requires_grad_()
        capture, pool = self._capture, self._pool
        with capture.counting(pool), self._host.capturing(whole_step=True) as aliases:
            for number in range(1, self._micro_batches + 1):
                forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
                with capture.into(forward, pool):
                    output = self._run_layers(x)
                    y.copy_(output.detach())
                with capture.into(backward, pool):
                    for_x.copy_(_backward(output, x, upstream, aliases))
                    if number == self._micro_batches:
                        expert_grad_batches.flush()
                del output
                trained = [parameter for parameter in aliases if parameter.requires_grad]
                loads = [router.loads.pop(self._batch) for router in self._routers]
                self._pairs.append(
                    _MicroBatchGraphs(x, y, upstream, for_x, forward, backward, trained, loads)
                )


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, graphs: _Graphs | _MicroBatchGraphs, afterwards: Callable[[list[Tensor]], None]
    ) -> Tensor:
        ctx.graphs, ctx.afterwards = graphs, afterwards
        graphs.x.detach().copy_(x)
        graphs.forward.replay()
        return graphs.y.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        ctx.graphs.upstream.copy_(upstream)
        ctx.graphs.backward.replay()
        ctx.afterwards(ctx.graphs.trained)
        return ctx.graphs.for_x.detach(), None, None
