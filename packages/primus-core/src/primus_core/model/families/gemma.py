"""Gemma 2, and the language model of Gemma 3."""

from primus_core.model.description import Model
from primus_core.model.family import FULL, SLIDING, Family, Hybrid, RopeByLayer
from primus_core.model.rotary_config import Config


class Gemma(Hybrid):
    names = Family.names | {"window": "sliding_window"}
    fixed = {"post_norms": True, "scale_embeddings": True, "activation": "geglu"}
    # The multimodal models' configs leave out whatever has its default.
    defaults = Family.defaults | {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    defaults |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
    defaults |= {"query_pre_attn_scalar": 256, "tie_word_embeddings": True, "max_position_embeddings": 131072}
    needs: Config = {"hidden_activation": "gelu_pytorch_tanh"}
    layer_types = {"sliding": SLIDING, "attention": FULL}
    # Our `post_attention_layernorm` is Llama's, which comes before the MLP.
    renames = {"post_attention_layernorm": "pre_feedforward_layernorm"}
    renames |= {"post_mixer_layernorm": "post_attention_layernorm"}


class _ZeroCentered(Gemma):
    names = Gemma.names | {"query_pre_attn_scalar": "query_pre_attn_scalar"}
    fixed = Gemma.fixed | {"zero_centered_norms": True}
    needs = Gemma.needs | {"use_bidirectional_attention": False}

    def write(self, model: Model) -> Config:
        return super().write(model) | {"query_pre_attn_scalar": model.query_pre_attn_scalar or model.head_dim}


class Gemma2(_ZeroCentered):
    model_type, architecture = "gemma2", "Gemma2ForCausalLM"
    names = _ZeroCentered.names | {"attention_softcap": "attn_logit_softcapping"}
    names |= {"logit_softcap": "final_logit_softcapping"}
    defaults = Gemma.defaults | {"vocab_size": 256000, "max_position_embeddings": 8192, "pad_token_id": 0}
    defaults |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    nulls = Family.nulls | {"attn_logit_softcapping": None, "final_logit_softcapping": None}


class Gemma3(_ZeroCentered, RopeByLayer):
    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    fixed = _ZeroCentered.fixed | {"qk_norm": True}
    defaults = Gemma.defaults | {"vocab_size": 262208, "sliding_window_pattern": 6}
    defaults |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
    needs = _ZeroCentered.needs | {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    interval, sliding_theta = "sliding_window_pattern", "rope_local_base_freq"

    def write(self, model: Model) -> Config:
        config, listed = super().write(model), self.layer_names(model)
        if FULL in listed:  # older versions of transformers read the interval, and not the list
            config[self.interval] = listed.index(FULL) + 1
        return config | {self.sliding_theta: model.sliding_rope_theta or model.rope_theta}
