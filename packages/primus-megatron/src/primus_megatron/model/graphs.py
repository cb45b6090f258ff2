"""Replays the decoder's forward and backward from CUDA graphs, where launching its kernels would take longer than
running them. The embedding and the loss, whose shapes follow the data, stay outside."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from megatron.core.utils import ensure_params_ready, unwrap_model
from torch import Tensor

from primus_core.training import Run, layer_specs
from primus_kernels.layers.micro_batch import MicroBatch, Spans
from primus_megatron.model.host import MegatronHost
from primus_megatron.model.layer import WithMicroBatch

# Python needs up to 2 ms for a layer, in which an H100 does this much. Larger layers keep the GPU busy as it is.
_LAYER_FLOPS = 1.2e12
_FEWEST_SEQUENCES = 16


def use_graphs(run: Run, model: Any) -> None:
    """`model` is a rank's only stage, in Megatron's wrappers."""
    experiment, stage = run.experiment, unwrap_model(model)
    shapes = [layer.tensors(experiment.model.hidden_size) for layer in layer_specs(experiment.model)]
    weights = max(sum(map(prod, each.values())) for each in shapes)
    tokens = run.plan.layout.micro_batch_size * experiment.data.seq_length
    if (
        not experiment.train.cuda_graphs
        or stage.host.device.type != "cuda"
        or 6 * weights * tokens > _LAYER_FLOPS
    ):
        return
    if obstacle := _obstacle(run, stage.host):
        run.kernel("layers", "eager", f"CUDA graphs do not capture {obstacle}")
    else:
        run.kernel("layers", "cuda-graphs", f"a micro-batch has only {tokens:,} tokens")
        stage.decoder.forward = _GraphedDecoder(model, stage)


def _obstacle(run: Run, host: MegatronHost) -> str | None:
    experiment, parallel = run.experiment, run.experiment.parallel
    obstacles = {
        "layers without the tuned kernels": experiment.train.kernels in ("stock", "reference"),
        "experts": experiment.model.moe,
        "a model that is split among ranks": parallel.tensor * parallel.context * parallel.pipeline > 1
        or parallel.shard == "weights",
        "activation checkpointing": host.config.recompute_granularity or experiment.train.offload,
        "dropout": host.hidden_dropout or host.attention_dropout or host.lora_dropout,
        "a chosen attention_backend": host.attention_backend != "auto",
    }
    return next((name for name, found in obstacles.items() if found), None)


class _StaticBatch:
    """What the layers read of a `MicroBatch`, at fixed addresses. Empty sequences fill up the packed ones."""

    trained = None  # the last layer then takes every token

    def __init__(self, batch: MicroBatch, sequences: int) -> None:
        self._batch, self._sequences, self.packed = batch, sequences, batch.packed
        self._inputs: dict[Any, tuple[Tensor, Callable[[MicroBatch], Tensor]]] = {}

    @property
    def positions(self) -> Tensor:
        return self._input("positions", lambda batch: batch.positions)

    @property
    def sample_lengths(self) -> Tensor:
        return self._input("sample_lengths", lambda batch: batch.sample_lengths)

    @property
    def offsets(self) -> Tensor | None:
        return self.spans().offsets if self.packed else None

    def spans(self, chunk: int | None = None) -> Spans:
        """The sizes are only a bound."""
        tokens = self._batch.tokens.numel()
        count = 1 + self._sequences + (tokens // chunk if chunk else 0)

        def filled(batch: MicroBatch) -> Tensor:
            offsets = batch.spans(chunk).offsets
            return torch.nn.functional.pad(offsets, (0, count - len(offsets)), value=tokens)

        return Spans([tokens], self._input(("offsets", chunk), filled))

    def load(self, batch: MicroBatch) -> None:
        for tensor, read in self._inputs.values():
            tensor.copy_(read(batch))

    def _input(self, name: Any, read: Callable[[MicroBatch], Tensor]) -> Tensor:
        if name not in self._inputs:
            self._inputs[name] = read(self._batch).clone(), read
        return self._inputs[name][0]


class _Graphs:
    """One pair. The backward adds the parameters' gradients to their buffers itself."""

    def __init__(
        self, layers: Callable[..., Tensor], host: MegatronHost, x: Tensor, batch: _StaticBatch, pool: Any
    ) -> None:
        self.x, self.batch = x.detach().clone().requires_grad_(), batch
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # With no gradient coming in, the pass that compiles the kernels adds nothing to the buffers.
        self.upstream = torch.zeros_like(x)

        def run_forward() -> Tensor:
            return layers(self.x, None, packed_seq_params=WithMicroBatch(batch=batch))

        def run_backward(y: Tensor) -> Tensor:
            trained = {parameter: alias for parameter, alias in aliases.items() if alias.requires_grad}
            for_x, *grads = torch.autograd.grad(
                y, [self.x, *trained.values()], self.upstream, allow_unused=True
            )
            for parameter, grad in zip(trained, grads, strict=True):
                if grad is not None:
                    parameter.main_grad.add_(grad)  # type: ignore[attr-defined]
            return for_x

        stream = torch.cuda.Stream()
        # NCCL's watchdog calls CUDA from a thread of its own.
        options: dict[str, Any] = {"pool": pool, "stream": stream, "capture_error_mode": "thread_local"}
        stream.wait_stream(torch.cuda.current_stream())
        with host.capturing() as aliases:
            with torch.cuda.stream(stream):
                run_backward(run_forward())
            with torch.cuda.graph(self.forward, **options):
                y = run_forward()
            with torch.cuda.graph(self.backward, **options):
                self.for_x = run_backward(y)
        self.y, self.trained = y.detach(), [parameter for parameter in aliases if parameter.requires_grad]


class _GraphedDecoder:
    def __init__(self, model: Any, stage: Any) -> None:
        self._model, self._host, self._layers = model, stage.host, stage.decoder.forward
        self._pool = torch.cuda.graph_pool_handle()  # shared, since only one micro-batch is under way
        self._graphs: dict[Any, _Graphs] = {}
        self._parameters = list(stage.parameters())

    def __call__(self, hidden_states: Tensor, *, packed_seq_params: WithMicroBatch, **options: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return self._layers(hidden_states, packed_seq_params=packed_seq_params, **options)
        batch, sequences = packed_seq_params.batch, _FEWEST_SEQUENCES
        while batch.packed and sequences < len(batch.spans().sizes):
            sequences *= 4
        if self._model.ddp_config.overlap_param_gather:
            ensure_params_ready(self._parameters)
        key = hidden_states.shape, batch.positions.shape, sequences
        if key not in self._graphs:
            static = _StaticBatch(batch, sequences)
            self._graphs[key] = _Graphs(self._layers, self._host, hidden_states, static, self._pool)
        self._graphs[key].batch.load(batch)
        return _Replay.apply(hidden_states, self._graphs[key], self._start_reduction)

    def _start_reduction(self, trained: list[Tensor]) -> None:
        """What Megatron's hook on each parameter would do."""
        model = self._model
        if model.ddp_config.overlap_grad_reduce:
            for parameter in trained:
                model.param_to_bucket_group[parameter].register_grad_ready(parameter, model.force_all_reduce)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, graphs: _Graphs, afterwards: Callable[[list[Tensor]], None]) -> Tensor:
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
