"""The mixers that carry a state along the row: the gated delta net, and Mamba2."""

from functools import partial
from typing import Any

from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from primus_core.backend import Model
from primus_kernels import gated_delta_rule, gated_rms_norm, mamba2_mix, pre_gated_delta_rule
from primus_megatron.model.kernels import kernel_impl
from primus_megatron.model.parameters import column, parameter, row
from primus_megatron.model.recompute import through
from primus_megatron.model.samples import offsets_of


class DeltaNet(MegatronModule):
    def __init__(
        self, model: Model, fused: bool, config: TransformerConfig, pg_collection: Any, **unused: Any
    ) -> None:
        super().__init__(config)
        assert model.delta_net
        net = self.net = model.delta_net
        self.tp_group, self.fused = pg_collection.tp, fused
        values = net.value_heads * net.value_dim
        self.convolved = 2 * net.key_heads * net.key_dim + values
        self.in_proj = column(
            config, self.tp_group, model.hidden_size, self.convolved + values + 2 * net.value_heads
        )
        self.conv_weight = parameter(config, self.convolved, 1, net.conv_width)
        self.A_log, self.dt_bias = parameter(config, net.value_heads), parameter(config, net.value_heads)
        self.norm_weight = parameter(config, net.value_dim)
        self.out_proj = row(config, self.tp_group, values, model.hidden_size)

    def forward(self, hidden_states: Tensor, packed_seq_params: Any, **unused: Any) -> tuple[Tensor, None]:
        net, impl, offsets = self.net, kernel_impl(), offsets_of(packed_seq_params)
        projected = self.in_proj(hidden_states)[0]

        def prepare(projected: Tensor) -> tuple[Tensor, ...]:
            q, k, v, gate, beta, g = pre_gated_delta_rule(
                *(projected.transpose(0, 1), self.conv_weight.squeeze(1), self.A_log, self.dt_bias),
                key_heads=net.key_heads,
                key_dim=net.key_dim,
                value_dim=net.value_dim,
                cu_seqlens=offsets,
                impl=impl if self.fused else "reference",
            )
            return q, k, v, beta, g, gate

        def scan(inputs: tuple[Tensor, ...]) -> Tensor:
            return gated_delta_rule(*inputs[:3], beta=inputs[3], g=inputs[4], cu_seqlens=offsets, impl=impl)

        if self.config.recompute_granularity == "selective":
            # The op's gate is a view, so freeing it would free the projection. A slice costs a padded gradient.
            mixed = through(self.config, lambda x: prepare(x)[:5], scan, projected)
            gate = projected.transpose(0, 1)[..., self.convolved : -2 * net.value_heads].view(mixed.shape)
        else:
            inputs = prepare(projected)
            mixed, gate = scan(inputs), inputs[5]
        return _gated_output(self, mixed, gate, gate_first=False, group_size=net.value_dim), None


class Mamba(MegatronModule):
    def __init__(self, model: Model, config: TransformerConfig, pg_collection: Any, **unused: Any) -> None:
        super().__init__(config)
        assert model.mamba
        mamba = self.mamba = model.mamba
        self.tp_group = pg_collection.tp
        inner, states = mamba.expand * model.hidden_size, mamba.groups * mamba.state_dim
        heads = inner // mamba.head_dim
        convolved, self.group_size = inner + 2 * states, inner // mamba.groups
        self.in_proj = column(config, self.tp_group, model.hidden_size, inner + convolved + heads)
        self.conv_weight = parameter(config, convolved, 1, mamba.conv_width)
        self.conv_bias = parameter(config, convolved)
        self.A_log, self.dt_bias, self.D = (parameter(config, heads) for _ in range(3))
        self.norm_weight = parameter(config, inner)
        self.out_proj = row(config, self.tp_group, inner, model.hidden_size)

    def forward(self, hidden_states: Tensor, packed_seq_params: Any, **unused: Any) -> tuple[Tensor, None]:
        mamba, projected = self.mamba, self.in_proj(hidden_states)[0]
        mixed, gate = mamba2_mix(
            *(projected.transpose(0, 1), self.conv_weight.squeeze(1), self.A_log, self.dt_bias, self.D),
            head_dim=mamba.head_dim,
            state_dim=mamba.state_dim,
            groups=mamba.groups,
            conv_bias=self.conv_bias,
            cu_seqlens=offsets_of(packed_seq_params),
            impl=kernel_impl(),
        )
        return _gated_output(self, mixed, gate, gate_first=True, group_size=self.group_size), None


def _gated_output(
    mixer: DeltaNet | Mamba, mixed: Tensor, gate: Tensor, *, gate_first: bool, group_size: int
) -> Tensor:
    """The norm reads the batch-first `mixed` and `gate` in place, and writes Megatron's sequence-first order."""
    norm = partial(
        gated_rms_norm,
        weight=mixer.norm_weight,
        gate_first=gate_first,
        group_size=group_size,
        eps=mixer.config.layernorm_epsilon,
        impl=kernel_impl(),
    )
    return through(
        mixer.config, norm, lambda x: mixer.out_proj(x)[0], mixed.transpose(0, 1), gate.transpose(0, 1)
    )
