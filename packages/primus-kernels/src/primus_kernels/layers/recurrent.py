"""The mixers that carry a state along the row: the gated delta net, and Mamba2. Their kernels are batch-first."""

from functools import partial
from typing import Any

from torch import Tensor

from primus_kernels import gated_delta_rule, gated_rms_norm, mamba2_mix, pre_gated_delta_rule
from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch


class DeltaNet:
    def __init__(
        self, scope: Scope, *, key_heads: int, value_heads: int, key_dim: int, value_dim: int, conv_width: int
    ) -> None:
        host, values = scope.host, value_heads * value_dim
        convolved = 2 * key_heads * key_dim + values
        self._host, self._gate = host, slice(convolved, convolved + values)
        self._shape: dict[str, Any] = {"key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim}
        parts = {
            "in_proj_qkv": convolved,
            "in_proj_z": values,
            "in_proj_b": value_heads,
            "in_proj_a": value_heads,
        }
        self._input = Linear(scope, parts, host.hidden_size, "column")
        self._conv = scope.parameter("conv1d.weight", convolved, 1, conv_width)
        self._rates = [scope.parameter(name, value_heads) for name in ("A_log", "dt_bias")]
        self._output = _GatedOutput(scope, values, value_dim, gate_first=False, group_size=value_dim)

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        host, projected = self._host, self._input(x)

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
        inner = heads * head_dim
        convolved = inner + 2 * groups * state_dim
        self._mix = partial(
            mamba2_mix, head_dim=head_dim, state_dim=state_dim, groups=groups, impl=scope.host.impl
        )
        self._input = Linear(scope, {"in_proj": inner + convolved + heads}, scope.host.hidden_size, "column")
        self._conv = scope.parameter("conv1d.weight", convolved, 1, conv_width)
        self._conv_bias = scope.parameter("conv1d.bias", convolved)
        self._rates = [scope.parameter(name, heads) for name in ("A_log", "dt_bias", "D")]
        self._output = _GatedOutput(scope, inner, inner, gate_first=True, group_size=inner // groups)

    def __call__(self, x: Tensor, batch: MicroBatch) -> Tensor:
        mixed, gate = self._mix(
            *(self._input(x).transpose(0, 1), self._conv().squeeze(1), *(each() for each in self._rates)),
            conv_bias=self._conv_bias(),
            cu_seqlens=batch.offsets,
        )
        return self._output(mixed, gate)


class _GatedOutput:
    def __init__(self, scope: Scope, inner: int, norm_width: int, **options: Any) -> None:
        host = self._host = scope.host
        self._weight = scope.parameter("norm.weight", norm_width)
        self._norm = partial(gated_rms_norm, eps=host.norm_eps, impl=host.impl, **options)
        self._linear = Linear(scope, {"out_proj": host.hidden_size}, inner, "row")

    def __call__(self, mixed: Tensor, gate: Tensor) -> Tensor:
        """The norm reads the batch-first `mixed` and `gate` in place, and writes them sequence-first."""
        norm = partial(self._norm, weight=self._weight())
        return self._host.chain("activation", norm, self._linear, mixed.transpose(0, 1), gate.transpose(0, 1))
