"""Grok, which transformers lacks, put together from Gemma 2's layers and Qwen3's experts."""

import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

GROK = (
    "model.init=portable model.num_heads=4 model.num_kv_heads=2 model.attention_softcap=0.5 model.moe.experts=4 "
    "model.moe.ffn_hidden_size=16 model.moe.balance_loss=0"
)


class Experts(torch.nn.Module):
    def __init__(self, model, dense):
        super().__init__()
        sizes = {"num_experts": model.moe.experts, "moe_intermediate_size": model.moe.ffn_hidden_size}
        config = transformers.Qwen3MoeConfig(
            hidden_size=model.hidden_size, hidden_act="gelu_pytorch_tanh", **sizes
        )
        config._experts_implementation = "eager"
        self.cap, self.experts = model.moe.softcap, Qwen3MoeExperts(config)
        self.gate = torch.nn.Linear(model.hidden_size, model.moe.experts, bias=False)
        self.shared_expert = dense if model.moe.shared_ffn_hidden_size else None

    def forward(self, x):
        logits = self.gate(x.flatten(0, 1))
        weights, chosen = (self.cap * (logits / self.cap).tanh() if self.cap else logits).softmax(-1).topk(2)
        routed = self.experts(x.flatten(0, 1), chosen, weights).view_as(x)
        return routed + self.shared_expert(x) if self.shared_expert else routed


class ScaledHead(torch.nn.Module):
    def __init__(self, head, divisor):
        super().__init__()
        self.weight, self.divisor = head.weight, divisor

    def forward(self, x):
        return x @ self.weight.T / self.divisor


def grok_model(model, weights):
    config = transformers.Gemma2Config(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        intermediate_size=model.moe.shared_ffn_hidden_size or 1,
        num_hidden_layers=model.num_layers,
        layer_types=["full_attention"] * model.num_layers,
        num_attention_heads=model.num_heads,
        num_key_value_heads=model.num_kv_heads,
        head_dim=model.head_dim,
        query_pre_attn_scalar=model.head_dim,
        rope_theta=model.rope_theta,
        rms_norm_eps=model.norm_eps,
        attn_logit_softcapping=model.attention_softcap,
        final_logit_softcapping=model.logit_softcap,
        tie_word_embeddings=model.tie_embeddings,
        pad_token_id=None,
    )
    built = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    built.lm_head = ScaledHead(built.lm_head, model.logits_scaling)
    for layer in built.model.layers:
        layer.mlp = Experts(model, layer.mlp)
    for name, weight in built.named_parameters():
        stack, _, kind = name.partition(".experts.")
        if kind:
            parts = ("gate", "up") if kind == "gate_up_proj" else ("down",)
            names = [f"{stack}.experts.{n}.{part}_proj.weight" for n in range(len(weight)) for part in parts]
            weight.data = torch.cat([torch.tensor(weights(each)) for each in names]).view_as(weight)
        elif weight.ndim == 2:  # Gemma's norms start at 1 + 0, which trains as Grok's 1 does
            weight.data = torch.tensor(weights(name))
    return built.double()
