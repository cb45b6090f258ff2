"""`train.kernels: stock`: TorchTitan's own layers and loss, which are batch-first.

Of its blocks, Qwen3's has transformers' rotary layout and a free head width. Without its head norms it is
Llama's, and with biases Qwen2's. It also takes TorchTitan's experts and MLA.
"""

import warnings
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.distributed.expert_parallel import ExpertParallel
from torchtitan.models.deepseek_v3.model.args import DeepSeekV3ModelArgs
from torchtitan.models.deepseek_v3.model.model import Attention as MLA
from torchtitan.models.llama4.infra.parallelize import apply_non_moe_tp
from torchtitan.models.moe import FeedForward, MoE, MoEArgs
from torchtitan.models.qwen3.model.args import Qwen3ModelArgs
from torchtitan.models.qwen3.model.model import TransformerBlock

from primus_core.backend import Model
from primus_core.training import rotary_frequencies
from primus_kernels.layers.host import Scope
from primus_kernels.layers.loss import Head
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.objectives import loss_sum
from primus_kernels.layers.router import Router
from primus_kernels.layers.softmax import CoreAttention
from primus_titan.model.decoder import Decoder
from primus_titan.model.host import TitanHost


class StockDecoder(Decoder):
    cross_entropy: Any

    @cached_property
    def _rotary_table(self) -> Tensor:
        model, device = self.experiment.model, self.host.device
        frequencies = torch.tensor(rotary_frequencies(model), dtype=torch.float32, device=device)
        angles = torch.outer(
            torch.arange(self.experiment.data.seq_length, device=device).float(), frequencies
        )
        if model.latent_attention:
            return torch.polar(torch.ones_like(angles), angles)
        return torch.cat([angles.cos(), angles.cos(), angles.sin(), angles.sin()], -1)

    def _layer(self, number: int, spec: Any) -> Any:
        return _Block(self.host, self.experiment.model, number, spec, self._rotary_table)

    def _loss(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        hidden = nn.functional.rms_norm(hidden, hidden.shape[2:], self._norm.weight(), self.host.norm_eps)
        return loss_sum(self.experiment.objective.loss, _Head(self), hidden, batch)


class _Head(Head):
    def __init__(self, stage: StockDecoder) -> None:
        self._stage = stage

    def log_probs(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        def losses(logits: Tensor, labels: Tensor) -> Tensor:
            return nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), labels.flatten(), reduction="none"
            )

        return -self._run(losses, hidden, batch).view(batch.targets.shape)

    def whole_loss(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        return self._run(self._stage.cross_entropy, hidden, batch)

    def _run(self, loss: Any, hidden: Tensor, batch: MicroBatch) -> Tensor:
        head, vocab_size, padding = self._stage.head(), self._stage.experiment.model.vocab_size, None
        hidden = hidden.transpose(0, 1).contiguous()
        if len(head) > vocab_size:
            padding = torch.zeros(len(head), dtype=head.dtype, device=head.device)
            padding[vocab_size:] = torch.finfo(head.dtype).min
        if isinstance(head, DTensor):
            mesh = head.device_mesh
            hidden = DTensor.from_local(hidden, mesh, [Shard(1)]).redistribute(placements=[Replicate()])
            if padding is not None:
                padding = distribute_tensor(padding, mesh, [Shard(0)], src_data_rank=None)
        labels = batch.targets.masked_fill(~batch.loss_mask, IGNORE_INDEX)
        total = loss(nn.functional.linear(hidden, head, padding), labels)
        return total.full_tensor() if isinstance(total, DTensor) else total


class _Block(TransformerBlock):
    attention: Any

    def __init__(self, host: TitanHost, model: Model, number: int, spec: Any, rotary_table: Tensor) -> None:
        shape = {"dim": model.hidden_size, "n_heads": model.num_heads}
        heads = {"n_kv_heads": model.num_kv_heads, "head_dim": model.head_dim, "qk_norm": model.qk_norm}
        super().__init__(
            number,
            Qwen3ModelArgs(**shape, **heads, hidden_dim=model.ffn_hidden_size, norm_eps=model.norm_eps),
        )
        self._host, self._rotary_table, self.router = host, rotary_table, None
        scope, mixer, key_dim = Scope(host, self, f"model.layers.{number}."), spec.mixer, model.head_dim
        if mla := model.latent_attention:
            ranks = {"q_lora_rank": mla.q_rank or 0, "kv_lora_rank": mla.kv_rank}
            widths = {
                "qk_nope_head_dim": key_dim,
                "qk_rope_head_dim": mla.rope_dim,
                "v_head_dim": mla.value_dim,
            }
            # transformers fixes this epsilon for the latents, whatever the other norms have.
            self.attention = MLA(DeepSeekV3ModelArgs(**shape, **ranks, **widths, norm_eps=1e-6))
            key_dim += mla.rope_dim
        self.attention.scaling = self.attention.softmax_scale = mixer.scale
        for name in ["wq", "wk", "wv"] * model.qkv_bias + ["wo"] * model.output_bias:
            linear = getattr(self.attention, name)
            linear.bias = nn.Parameter(torch.empty(linear.out_features))
        if host.context.size > 1:
            sizes = model.num_heads, model.num_kv_heads, key_dim, mla.value_dim if mla else key_dim
            self.attention.inner_attention = _ContextAttention(CoreAttention(scope, sizes, mixer.scale))
        if router := getattr(spec.feed_forward, "router", None):
            del self.feed_forward
            self.moe_enabled, self.moe = True, _experts(host, spec.feed_forward)
            self.router = Router(scope / "mlp.gate", **vars(router))
        if mesh := host.dims.get_optional_mesh("tp"):
            with warnings.catch_warnings(action="ignore"):  # the plan also names the embedding and the head
                apply_non_moe_tp(nn.ModuleDict({"layers": nn.ModuleDict({"0": self})}), mesh, True, False)
            by_head = SequenceParallel(sequence_dim=2, use_local_output=True)
            parallelize_module(
                self.attention, mesh, dict.fromkeys(["q_norm", "k_norm"] * model.qk_norm, by_head)
            )

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        x, positions = (
            x.transpose(0, 1).contiguous(),
            batch.positions if self._host.context.size > 1 else None,
        )
        if not self.router:
            return super().forward(x, self._rotary_table, None, positions).transpose(0, 1)
        x = x + self.attention(self.attention_norm(x), self._rotary_table, None, positions)
        normed = self.ffn_norm(x)
        # TorchTitan has no balance loss and keeps its scores to itself, so ours routes again to add that gradient.
        return (x + self.moe(normed) + 0 * self.router(normed.transpose(0, 1), batch)[0].sum()).transpose(
            0, 1
        )


def _experts(host: TitanHost, spec: Any) -> MoE:
    router, grouped = spec.router, spec.router.top_groups < spec.router.groups
    args = MoEArgs(
        num_experts=router.experts,
        num_shared_experts=0,
        score_func=router.score,
        route_norm=router.normalize,
        route_scale=router.scale,
        score_before_experts=spec.weigh_inputs,
        top_k=router.top_k,
        num_expert_groups=router.groups if grouped else None,
        num_limited_groups=router.top_groups if grouped else None,
        load_balance_coeff=1.0 if router.expert_bias else None,  # only to get the buffer
        use_grouped_mm=host.device.type == "cuda"
        and host.dtype == torch.bfloat16,  # it would round fp32 to bf16
    )
    moe = MoE(args, host.hidden_size, spec.width)
    if spec.shared_expert:
        moe.shared_experts = FeedForward(host.hidden_size, spec.shared_expert.width)
    if host.dims.ep_enabled:
        parallelize_module(moe.experts, host.dims.get_mesh("ep"), ExpertParallel())
    return moe


class _ContextAttention(nn.Module):
    """TorchTitan's ring attention exists only as CUDA kernels. This takes its [batch, heads, tokens, width]."""

    def __init__(self, core: CoreAttention) -> None:
        super().__init__()
        self._core = core

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **unused: Any) -> Tensor:
        q, k, v = (each.permute(2, 0, 1, 3) for each in (q, k, v))
        return self._core.over_context(q, k, v).unflatten(2, (q.size(2), -1)).permute(1, 2, 0, 3)
