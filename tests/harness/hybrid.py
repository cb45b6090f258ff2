"""Zebra-Llama, which transformers lacks, put together from its latent attention, Mamba2 mixer and MLP."""

import torch
import transformers
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

ZEBRA = (
    "model=zebra_llama_1B model.init=portable model.num_heads=4 model.head_dim=8 model.mixers=[attention,mamba] "
    "model.latent_attention='{q_rank: 24, kv_rank: 16, rope_dim: 4, value_dim: 8}' "
    "model.mamba='{head_dim: 16, state_dim: 8, groups: 2}'"
)


class InPlaceOfAttention(torch.nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer = mixer

    def forward(self, hidden_states, **unused):
        return self.mixer(hidden_states), None


def hybrid_model(model, weights):
    latent, mamba = model.latent_attention, model.mamba
    decoder = transformers.DeepseekV3Config(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        rms_norm_eps=model.norm_eps,
        num_hidden_layers=model.num_layers,
        first_k_dense_replace=model.num_layers,
        num_attention_heads=model.num_heads,
        num_key_value_heads=model.num_heads,
        q_lora_rank=latent.q_rank,
        kv_lora_rank=latent.kv_rank,
        v_head_dim=latent.value_dim,
        qk_nope_head_dim=model.head_dim,
        qk_rope_head_dim=latent.rope_dim,
        rope_theta=model.rope_theta,
        intermediate_size=model.ffn_hidden_size,
        tie_word_embeddings=model.tie_embeddings,
    )
    mixers = transformers.Mamba2Config(
        hidden_size=model.hidden_size,
        expand=mamba.expand,
        head_dim=mamba.head_dim,
        num_heads=mamba.expand * model.hidden_size // mamba.head_dim,
        state_size=mamba.state_dim,
        n_groups=mamba.groups,
        layer_norm_epsilon=model.norm_eps,
    )
    built = transformers.AutoModelForCausalLM.from_config(decoder, attn_implementation="eager")
    for number, layer in enumerate(built.model.layers):
        if model.mixer(number) == "mamba":
            layer.self_attn = InPlaceOfAttention(Mamba2Mixer(mixers, number))
    for name, weight in built.named_parameters():
        weight.data = torch.tensor(weights(name.replace("self_attn.mixer", "mixer")))
    return built.double()
