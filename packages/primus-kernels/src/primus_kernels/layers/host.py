"""What the layers ask of the engine that runs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from primus_kernels._runtime.dispatch import Impl
from primus_kernels.layers.groups import Group

Split = Literal["none", "column", "row", "expert", "expert_column", "expert_row"]
"""Tensor parallelism splits a column-parallel tensor's first axis and a row-parallel one's second. Expert
parallelism splits a stack's first axis, and with the last two each of its matrices is split by tensor too."""
Getter = Callable[[], Tensor]
"""This rank's part of a parameter. FSDP replaces parameters, so a layer looks each one up when it needs it."""


class Projection(NamedTuple):
    """Linear layers that read the same input, and run as one GEMM."""

    parts: Mapping[str, int]
    """Each one's name and outputs."""
    inputs: int
    split: Split
    order: NDArray[np.int64] | None = None
    """Which of the parts' rows the GEMM has. Tensor ranks take equal runs of these. None is all of them, of
    which each rank takes its share of each part."""
    bias: bool = False
    experts: int = 0
    sections: Sequence[int] = ()
    """Where a part has several kinds of rows: the runs, in the place of the parts, that the tensor ranks split."""
    embedding: bool = False
    """Its rows are looked up, so QLoRA leaves it whole."""

    def own_rows(self, group: Group, *, ordered: bool = True) -> NDArray[np.int64]:
        """This rank's outputs, among the rows of the parts end to end."""
        rank, ranks = (group.rank, group.size) if self.split.endswith("column") else (0, 1)
        return self.rows_of(rank, ranks, ordered=ordered)

    def own_columns(self, group: Group) -> slice:
        """This rank's inputs."""
        width = self.inputs // group.size
        return (
            slice(group.rank * width, (group.rank + 1) * width) if self.split.endswith("row") else slice(None)
        )

    def rows_of(self, rank: int, ranks: int, *, ordered: bool) -> NDArray[np.int64]:
        """Unless `ordered`, its share of each part."""
        if ordered and self.order is not None:
            return np.split(self.order, ranks)[rank]
        ends = np.cumsum((ordered and self.sections) or list(self.parts.values()))
        return np.concatenate(
            [np.split(run, ranks)[rank] for run in np.split(np.arange(ends[-1]), ends[:-1])]
        )


class Weights(Protocol):
    """A projection's parameters, as the engine stores them."""

    @property
    def module(self) -> Callable[[Tensor], Any] | None:
        """The engine's own parallel linear, if it has one. It returns a pair, of which the output comes first."""

    def matrix(self, *, accumulate: bool = True) -> AbstractContextManager[tuple[Tensor, Tensor | None]]:
        """This rank's weight in one piece, with its buffer as in `Host.with_buffer`."""

    def bias(self) -> Tensor: ...


@dataclass(eq=False, kw_only=True)
class Host(ABC):
    """The settings and process groups of one rank. A backend adds how its engine keeps parameters."""

    hidden_size: int
    norm_eps: float
    zero_centered_norms: bool
    logits_scaling: float = 1.0
    logit_softcap: float | None = None
    z_loss: float = 0.0
    dtype: torch.dtype
    device: torch.device
    impl: Impl
    report: Callable[[str, str, str], None]
    """Takes an op, what runs it, and why."""
    error: type[Exception]
    """For a setting that turns out to have no kernel."""
    tensor: Group
    context: Group
    expert: Group
    token_groups: Sequence[Group]
    """Together these span the ranks that run a layer on other tokens."""
    packed: bool
    deterministic: bool
    fp8: bool
    fp8_cache: dict[Any, Any] | None = None
    """The weights in FP8, from their first use in a step to its end."""
    lora: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the adapter's tensors, by name."""
    lora_scale: float = 1.0
    lora_dropout: float = 0.0
    quantized: bool = False
    """Whether the linear layers are frozen in NF4. The engine then has none of their weights."""
    fp8_weights: bool = False
    """Whether a teacher's linear layers hold their weights only in FP8."""
    shares_prompts: bool = False
    """Whether the samples come in pairs, whose hidden states are the same as long as their tokens are."""
    loss_options: dict[str, Any] = field(default_factory=dict)
    """Keywords for the objective's loss."""
    vision: Callable[[], tuple[Callable[..., Any], Callable[[str], NDArray[Any]]]] | None = None
    """Gives a way to build the vision tower, from its dtype, and to read its weights."""
    recomputes: Collection[str] = ()
    """Selective activation checkpointing: some of `activation`, `layernorm`, `core_attn` and `mlp`."""
    compiled: bool = False
    checkpointed: bool = False
    """Whether `torch.utils.checkpoint` or the compiler decides what a layer saves."""
    stored_adjacent: int = 0
    """The engine stores this many channels of each head reordered: in the QK norms too, and in NoPE layers."""
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    attention_backend: str = "auto"
    sdpa_backends: Collection[str] = ("cudnn", "flash", "memory-efficient", "unfused")
    core_attention: Callable[[bool, Tensor, Tensor, Tensor], Tensor] | None = None
    """The engine's own, in the place of ours. It takes whether this is training, then q, k and v."""
    splits_experts: bool = False
    """Whether the tensor ranks split each expert's width. Otherwise each routes its own tokens."""
    overlaps_tensor: bool = False
    overlaps_experts: bool = False
    overlaps_shared_expert: bool = True
    fuses_delta_rule_inputs: bool = True
    _unsaved: dict[int, Getter] = field(default_factory=dict, init=False)

    @abstractmethod
    def parameter(self, owner: nn.Module, name: str, shape: tuple[int, ...], split: Split) -> Getter:
        """Register a tensor under `owner`. `shape` is that of the whole."""

    @abstractmethod
    def buffer(self, owner: nn.Module, name: str, size: int) -> Getter:
        """An fp32 vector that checkpoints hold and the optimizer does not."""

    @abstractmethod
    def weights(self, owner: nn.Module, projection: Projection) -> Weights: ...

    @abstractmethod
    def local(self, parameter: Tensor) -> Tensor:
        """This rank's part as a plain tensor, ready to be read."""

    @abstractmethod
    def with_buffer(self, parameter: Tensor) -> tuple[Tensor, Tensor | None]:
        """`local`, and the fp32 buffer to which an op adds the gradient. None where autograd must carry it."""

    def gather(self, x: Tensor) -> Tensor:
        """The whole sequence. The backward sums the tensor ranks' gradients."""
        return self.tensor.all_gather(x)

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's part of the sum over the tensor ranks."""
        return self.tensor.reduce_scatter(x)

    def final_logits(self, logits: Tensor) -> Tensor:
        """What the softmax takes, for a head that holds the output layer's whole result."""
        logits = logits if self.logits_scaling == 1 else logits / self.logits_scaling
        return (
            self.logit_softcap * (logits.float() / self.logit_softcap).tanh()
            if self.logit_softcap
            else logits
        )

    def dropout_rng(self) -> AbstractContextManager[Any]:
        """Random numbers that differ between the tensor ranks."""
        return nullcontext()

    def checkpoint(self, part: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, recomputed in the backward if `recomputes` has `part`."""
        return function(*inputs)

    def chain(
        self, part: str, make: Callable[..., Any], use: Callable[[Any], Tensor], *inputs: Tensor
    ) -> Tensor:
        """`use(make(*inputs))`. If `recomputes` has `part`, what `make` returns is freed until the backward."""
        return use(make(*inputs))

    @contextmanager
    def unsaved(self, make: Getter) -> Iterator[Tensor]:
        """`make()`, of which no op in the block keeps a copy. The backward recomputes it.

        A layer that is itself being recomputed does keep it, since its backward comes next.
        """
        made = make()
        if self.checkpointed or not torch.is_grad_enabled() or torch._C._current_graph_task_id() >= 0:
            yield made
            return
        # Only the innermost hooks run, so they serve the blocks around them too.
        outer = self._unsaved
        makers = self._unsaved = outer | {made.untyped_storage().data_ptr(): make}

        def pack(saved: Tensor) -> Any:
            if maker := makers.get(saved.untyped_storage().data_ptr()):
                return maker, (saved.shape, saved.stride(), saved.storage_offset())
            return saved.detach()

        def unpack(kept: Any) -> Tensor:
            return kept if isinstance(kept, Tensor) else kept[0]().as_strided(*kept[1])

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield made
        finally:
            self._unsaved = outer


@dataclass(frozen=True)
class Scope:
    """Where in the model a layer is being built."""

    host: Host
    owner: nn.Module
    prefix: str

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def parameter(self, name: str, *shape: int, split: Split = "none") -> Getter:
        return self.host.parameter(self.owner, self.prefix + name, shape, split)


def holder(owner: nn.Module, path: str, kind: type[nn.Module] = nn.Module) -> tuple[nn.Module, str]:
    """The module that is to have the attribute at `path`, and that attribute's name. Missing modules are added."""
    *parents, leaf = path.split(".")
    for name in parents:
        if not hasattr(owner, name):
            owner.add_module(name, kind())
        owner = getattr(owner, name)
    return owner, leaf
