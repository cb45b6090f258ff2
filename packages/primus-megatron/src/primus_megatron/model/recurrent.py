"""The mixers that carry a state along the row: the gated delta net, and Mamba2."""

from typing import Any

import torch
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor
from torch.nn.functional import silu, softplus

from primus_core.backend import Model
from primus_kernels import causal_conv1d, gated_delta_rule, mamba2_scan, pre_gated_delta_rule, rms_norm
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
            q, k, v, _, beta, g = pre_gated_delta_rule(
                *(projected.transpose(0, 1), self.conv_weight[:, 0], self.A_log, self.dt_bias),
                key_heads=net.key_heads,
                key_dim=net.key_dim,
                value_dim=net.value_dim,
                cu_seqlens=offsets,
                impl=impl if self.fused else "reference",
            )
            return q.contiguous(), k.contiguous(), v.contiguous(), beta.contiguous(), g.contiguous()

        def scan(inputs: tuple[Tensor, ...]) -> Tensor:
            return gated_delta_rule(*inputs[:3], beta=inputs[3], g=inputs[4], cu_seqlens=offsets, impl=impl)

        def gated_norm(mixed: Tensor, projected: Tensor) -> Tensor:
            gate = projected[..., self.convolved : -2 * net.value_heads]
            normed = rms_norm(mixed, self.norm_weight, eps=self.config.layernorm_epsilon, impl=impl)
            return (silu(gate) * normed.flatten(2).transpose(0, 1)).contiguous()

        mixed = through(self.config, prepare, scan, projected)
        return through(self.config, gated_norm, lambda x: self.out_proj(x)[0], mixed, projected), None


class Mamba(MegatronModule):
    def __init__(self, model: Model, config: TransformerConfig, pg_collection: Any, **unused: Any) -> None:
        super().__init__(config)
        assert model.mamba
        mamba = self.mamba = model.mamba
        self.tp_group = pg_collection.tp
        inner, states = mamba.expand * model.hidden_size, mamba.groups * mamba.state_dim
        heads = inner // mamba.head_dim
        self.projected, self.convolved = [inner, inner + 2 * states, heads], [inner, states, states]
        self.in_proj = column(config, self.tp_group, model.hidden_size, sum(self.projected))
        self.conv_weight = parameter(config, sum(self.convolved), 1, mamba.conv_width)
        self.conv_bias = parameter(config, sum(self.convolved))
        self.A_log, self.dt_bias, self.D = (parameter(config, heads) for _ in range(3))
        self.norm_weight = parameter(config, inner)
        self.out_proj = row(config, self.tp_group, inner, model.hidden_size)

    def forward(self, hidden_states: Tensor, packed_seq_params: Any, **unused: Any) -> tuple[Tensor, None]:
        mamba, impl, eps = self.mamba, kernel_impl(), self.config.layernorm_epsilon
        offsets = offsets_of(packed_seq_params)
        gate, mixed, step = self.in_proj(hidden_states)[0].split(self.projected, -1)
        mixed = causal_conv1d(
            mixed.transpose(0, 1), self.conv_weight[:, 0], self.conv_bias, cu_seqlens=offsets, impl=impl
        )
        x, writes, reads = mixed.split(self.convolved, -1)
        scanned = mamba2_scan(
            x.unflatten(-1, (-1, mamba.head_dim)),
            softplus(step.transpose(0, 1).float() + self.dt_bias),
            -self.A_log.float().exp(),
            writes.unflatten(-1, (mamba.groups, -1)),
            reads.unflatten(-1, (mamba.groups, -1)),
            self.D,
            cu_seqlens=offsets,
            impl=impl,
        )

        def gated_norm(scanned: Tensor, gate: Tensor) -> Tensor:
            gated = silu(gate) * scanned.flatten(2).transpose(0, 1)
            if mamba.groups == 1:
                return rms_norm(gated, self.norm_weight, eps=eps, impl=impl)
            groups = gated.unflatten(-1, (mamba.groups, -1))
            return torch.rms_norm(groups, groups.shape[-1:], eps=eps).flatten(2) * self.norm_weight

        return through(self.config, gated_norm, lambda x: self.out_proj(x)[0], scanned, gate), None
