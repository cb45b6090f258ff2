"""The mixers that carry a state along the row: the gated delta net, and Mamba2. Their kernels are batch-first."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from primus_kernels import (
    causal_conv1d,
    gated_delta_rule,
    gated_rms_norm,
    mamba2_mix,
    mamba2_scan,
    pre_gated_delta_rule,
)
from primus_kernels.layers.context import free_until_backward
from primus_kernels.layers.head_split import HeadSplit
from primus_kernels.layers.host import Getter, Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch


class DeltaNet:
    def __init__(
        self, scope: Scope, *, key_heads: int, value_heads: int, key_dim: int, value_dim: int, conv_width: int
    ) -> None:
        host, split = self._host, self._split = scope.host, HeadSplit(scope.host)
        key, value, rate = (key_heads, key_dim), (value_heads, value_dim), (value_heads, 1)
        self._sections, values = [key, key, value, value, rate, rate], value_heads * value_dim
        self._shape: dict[str, Any] = {
            "key_heads": split.own(key_heads),
            "key_dim": key_dim,
            "value_dim": value_dim,
        }
        own_keys, own_values = 2 * split.own(key_heads) * key_dim, values // split.ranks
        self._gate = slice(own_keys + own_values, own_keys + 2 * own_values)
        parts = {
            "in_proj_qkv": 2 * key_heads * key_dim + values,
            "in_proj_z": values,
            "in_proj_b": value_heads,
            "in_proj_a": value_heads,
        }
        sizes = list(map(math.prod, self._sections))
        self._input = Linear(scope, parts, host.hidden_size, "column", sections=sizes)
        self._conv = split.parameter(scope, "conv1d.weight", [key, key, value], 1, conv_width)
        self._rates = [split.parameter(scope, name, [rate]) for name in ("A_log", "dt_bias")]
        norm = partial(gated_rms_norm, gate_first=False, group_size=value_dim, impl=host.impl)
        self._output = _GatedOutput(scope, split, values, norm, scope.parameter("norm.weight", value_dim))

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        host, projected = self._host, self._split.to_heads(self._input(x), self._sections)

        def prepare(projected: Tensor) -> tuple[Tensor, ...]:
            q, k, v, gate, beta, g = pre_gated_delta_rule(
                *(projected.transpose(0, 1), self._conv().squeeze(1), *(each() for each in self._rates)),
                **self._shape,
                cu_seqlens=batch.offsets,
                impl=host.impl if host.fuses_delta_rule_inputs else "reference",
            )
            return q, k, v, beta, g, gate

        def scan(inputs: tuple[Tensor, ...]) -> Tensor:
            q, k, v, beta, g = inputs[:5]
            return gated_delta_rule(q, k, v, beta=beta, g=g, cu_seqlens=batch.offsets, impl=host.impl)

        if "activation" not in host.recomputes:
            inputs = prepare(projected)
            return self._output(scan(inputs), inputs[5])
        # The op's gate is a view, so freeing it would free the projection. A slice costs a padded gradient.
        mixed = host.chain("activation", lambda x: prepare(x)[:5], scan, projected)
        return self._output(mixed, projected.transpose(0, 1)[..., self._gate].view(mixed.shape))


class Mamba:
    def __init__(
        self, scope: Scope, *, heads: int, head_dim: int, state_dim: int, groups: int, conv_width: int
    ) -> None:
        host, split, inner = scope.host, HeadSplit(scope.host), heads * head_dim
        value, state, rate = (heads, head_dim), (groups, state_dim), (heads, 1)
        # Ranks that share a group each convolve a part of its B and C, so that none keeps them whole.
        self._shares_groups = groups % split.ranks > 0 and groups * state_dim % split.ranks == 0
        state = (groups * state_dim, 1) if self._shares_groups else state
        self._host, self._groups = host, groups
        self._split, self._sections = split, [value, value, state, state, rate]
        self._mix = partial(
            mamba2_mix, head_dim=head_dim, state_dim=state_dim, groups=split.own(groups), impl=host.impl
        )
        sizes = list(map(math.prod, self._sections))
        self._input = Linear(scope, {"in_proj": sum(sizes)}, host.hidden_size, "column", sections=sizes)
        self._conv = split.parameter(scope, "conv1d.weight", [value, state, state], 1, conv_width)
        self._conv_bias = split.parameter(scope, "conv1d.bias", [value, state, state])
        self._rates = [split.parameter(scope, name, [rate]) for name in ("A_log", "dt_bias", "D")]
        norm = partial(gated_rms_norm, gate_first=True, group_size=inner // groups, impl=host.impl)
        if groups % split.ranks:
            norm = partial(split.gated_norm, groups=groups)
            host.report("gated_rms_norm", "reference", "a group's channels lie on several ranks")
        self._output = _GatedOutput(scope, split, inner, norm, split.parameter(scope, "norm.weight", [value]))

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        projected = self._split.to_heads(self._input(x), self._sections)
        if self._shares_groups:
            return self._output(*self._mix_shared(projected.transpose(0, 1), batch))
        mixed, gate = self._mix(
            *(projected.transpose(0, 1), self._conv().squeeze(1), *(each() for each in self._rates)),
            conv_bias=self._conv_bias(),
            cu_seqlens=batch.offsets,
        )
        return self._output(mixed, gate)

    def _mix_shared(self, projected: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """`mamba2_mix` in its steps, with B and C gathered after the convolution."""
        inner, _, state, _, heads = (math.prod(each) // self._split.ranks for each in self._sections)
        options: dict[str, Any] = {"cu_seqlens": batch.offsets, "impl": self._host.impl}
        gate, unconvolved, dt = projected.split([inner, inner + 2 * state, heads], -1)
        convolved = causal_conv1d(unconvolved, self._conv().squeeze(1), self._conv_bias(), **options)
        x, *parts = convolved.split([inner, state, state], -1)
        gather = partial(self._split.own_groups, groups=self._groups)
        (A_log, dt_bias, D), (B, C) = (each() for each in self._rates), map(gather, parts)
        steps = softplus(dt.float() + dt_bias.float())
        mixed = mamba2_scan(x.unflatten(-1, (heads, -1)), steps, -A_log.float().exp(), B, C, D, **options)
        for whole, part in zip((B, C), parts, strict=True):
            free_until_backward(self._host, whole, partial(gather, part.detach()), mixed)
        return mixed, gate


class _GatedOutput:
    def __init__(
        self, scope: Scope, split: HeadSplit, inner: int, norm: Callable[..., Tensor], weight: Getter
    ) -> None:
        self._host, self._split, self._norm, self._weight = scope.host, split, norm, weight
        self._linear = Linear(scope, {"out_proj": scope.host.hidden_size}, inner, "row")

    def __call__(self, mixed: Tensor, gate: Tensor) -> Tensor:
        """The norm reads the batch-first `mixed` and `gate` in place, and writes them sequence-first."""

        def normed(mixed: Tensor, gate: Tensor) -> Tensor:
            output = self._norm(mixed, gate, weight=self._weight(), eps=self._host.norm_eps)
            return self._split.to_tokens(output)

        return self._host.chain(
            "activation", normed, self._linear, mixed.transpose(0, 1), gate.transpose(0, 1)
        )
