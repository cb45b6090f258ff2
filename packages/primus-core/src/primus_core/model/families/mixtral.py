"""Mixtral."""

from primus_core.model.family import Family, Routed


class Mixtral(Routed):
    model_type, architecture = "mixtral", "MixtralForCausalLM"
    defaults = Routed.defaults | {"num_key_value_heads": 8, "num_experts_per_tok": 2, "rope_theta": 1e6}
    defaults |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    needs = Routed.needs | {"sliding_window": None, "router_jitter_noise": 0.0}
    aliases = {"num_experts": "num_local_experts"}
    renames = {"mlp.": "block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

    def loaded_name(self, name: str, multimodal: bool) -> str:
        """transformers gives the tensors our names as it reads them."""
        return Family().loaded_name(name, multimodal)
