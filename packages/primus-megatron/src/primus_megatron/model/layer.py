"""The transformer layer, with each residual add fused into the norm that follows it."""

from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import ensure_params_ready, make_viewless_tensor
from torch import Tensor

from primus_kernels import add_rms_norm, has_hopper_mlp, rms_norm, swiglu, swiglu_mlp
from primus_megatron.model.kernels import kernel_impl
from primus_megatron.model.main_grad import with_buffers
from primus_megatron.model.recompute import remade, through
from primus_megatron.model.samples import pick


class Sum(NamedTuple):
    """A residual add that is left for the next norm to do."""

    branch: Tensor
    residual: Tensor


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self._dtype = config.params_dtype
        self.eps, self.zero_centered = eps, config.layernorm_zero_centered_gamma
        start = torch.full((hidden_size,), float(not self.zero_centered), dtype=config.params_dtype)
        self.weight = torch.nn.Parameter(start)
        # Each rank sees only its part of the sequence, so Megatron must sum this gradient over them.
        vars(self.weight).update(sequence_parallel=config.sequence_parallel, is_rmsnorm_weight=True)

    def forward(self, x: Tensor | Sum) -> Any:
        """For a `Sum`, also returns its value."""
        options: dict[str, Any] = {
            "eps": self.eps,
            "zero_centered": self.zero_centered,
            "impl": kernel_impl(),
        }
        if not isinstance(x, Sum):
            return rms_norm(x.to(self._dtype), self.weight, **options)
        if x.residual.dtype == x.branch.dtype:
            return add_rms_norm(x.branch, x.residual, self.weight, **options)
        total = x.branch + x.residual  # the residual stream is in fp32
        return self.forward(total), total


class GatedMLP(MLP):
    fuses = True

    def ready_weights(self) -> tuple[tuple[Tensor, Tensor], Any]:
        """The two weights and their gradient buffers, for an op that takes the linears' place."""
        weights = self.linear_fc1.weight, self.linear_fc2.weight
        ensure_params_ready(weights)  # their modules' hooks, which wait for the gather, never run
        (gate_up, down), buffers = with_buffers(self.config, *weights)
        return (gate_up, down), buffers

    def forward(self, hidden_states: Tensor, **unused: Any) -> Any:
        config = self.config
        # The linears overlap tensor parallelism's collectives, and have the hooks for LoRA, FSDP and FP8.
        plain = config.gradient_accumulation_fusion and config.tensor_model_parallel_size == 1 and self.fuses
        plain = plain and config.recompute_granularity != "selective" and kernel_impl() != "reference"
        if plain and has_hopper_mlp(hidden_states, self.linear_fc2.weight):
            weights, buffers = self.ready_weights()
            return swiglu_mlp(hidden_states, *weights, weight_grads=buffers, impl=kernel_impl()), None
        activate = partial(swiglu, impl=kernel_impl())
        if hasattr(self.linear_fc2.weight, "adapter"):
            # The widest input that a layer keeps, and only for one small gradient.
            return remade(activate, lambda x: self.linear_fc2(x)[0], self.linear_fc1(hidden_states)[0]), None
        return through(
            self.config, activate, lambda x: self.linear_fc2(x)[0], self.linear_fc1(hidden_states)[0]
        ), None


class FusedLayer(TransformerLayer):
    leaves_sum = False
    """Whether the next layer takes a `Sum`. Between stages and recomputed layers only a tensor can pass."""
    feeds_loss = False
    """Whether only the fused loss reads the output. Its feed-forward block then leaves out the prompts."""

    def forward(self, hidden_states: Tensor | Sum, **inputs: Any) -> tuple[Tensor | Sum, None]:
        if isinstance(hidden_states, Sum):
            normed, residual = self.input_layernorm(hidden_states)
        else:
            normed, residual = self.input_layernorm(hidden_states), hidden_states
        packed = inputs.get("packed_seq_params")
        mixed = self.self_attention(
            normed, attention_mask=None, rotary_pos_emb=inputs["rotary_pos_emb"], packed_seq_params=packed
        )
        branch = _biased(*mixed)
        if self.feeds_loss and packed and packed.trained is not None:
            branch, residual = (pick(x.flatten(0, 1), packed.trained)[:, None] for x in (branch, residual))
        if not isinstance(self.mlp, IdentityOp):
            normed, residual = self.pre_mlp_layernorm(Sum(branch, residual))
            branch = _biased(*self._run_mlp(normed, residual, None, None, packed_seq_params=packed))
        if self.leaves_sum:
            return Sum(branch, residual), None
        output = branch + residual
        return make_viewless_tensor(output, requires_grad=output.requires_grad, keep_graph=True), None


def _biased(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output + bias


def why_unfused(config: TransformerConfig) -> str | None:
    """The setting, if any, that needs Megatron's own layer around the tuned pieces."""
    needs = {
        "hidden_dropout": config.hidden_dropout,
        "recompute_modules": config.recompute_granularity == "selective"
        and "layernorm" in config.recompute_modules,
    }
    return next((key for key, needed in needs.items() if needed), None)
