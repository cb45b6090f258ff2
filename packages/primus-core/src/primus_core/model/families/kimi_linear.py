"""Kimi Linear: Kimi Delta Attention, with NoPE MLA in some layers."""

from primus_core.errors import ConfigError
from primus_core.model.description import Model
from primus_core.model.families.deepseek import LATENT_NAMES, DeepSeekV3, ListedDenseLayers, SharedExperts
from primus_core.model.family import FULL, Family, Hybrid, NoRope
from primus_core.model.rotary_config import Config

_LINEAR = "linear_attn_config"
_INSIDE = {"num_heads": "linear_num_heads", "head_dim": "linear_head_dim"}
_INSIDE |= {"short_conv_kernel_size": "linear_conv_kernel_dim"}
_LAYERS = {"kda_layers": "kda", "full_attn_layers": "nope"}


class KimiLinear(Hybrid, NoRope, ListedDenseLayers):
    model_type, architecture = "kimi_linear", "KimiLinearForCausalLM"
    names = SharedExperts.names | LATENT_NAMES | {"moe.normalize": "norm_topk_prob"}
    part_names = {"kda.heads": "linear_num_heads", "kda.conv_width": "linear_conv_kernel_dim"}
    part_names |= dict.fromkeys(("kda.key_dim", "kda.value_dim"), "linear_head_dim")
    fixed = DeepSeekV3.fixed
    defaults = DeepSeekV3.defaults | {"q_lora_rank": None, "num_key_value_heads": 32, "rms_norm_eps": 1e-5}
    defaults |= {"routed_scaling_factor": 2.446, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    defaults |= {"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4}
    defaults |= {"max_position_embeddings": 1048576, "pad_token_id": 163839}
    needs = SharedExperts.needs | {"mla_use_nope": True, "moe_router_activation_func": "sigmoid"}
    aliases = {"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"}
    aliases |= {"num_experts_per_token": "num_experts_per_tok", "num_shared_experts": "n_shared_experts"}
    aliases |= {"moe_renormalize": "norm_topk_prob", "num_expert_group": "n_group"}
    aliases |= {"model_max_length": "max_position_embeddings"}
    layer_types = {"kda": "linear_attention", "nope": FULL}
    renames = {"kda.": "self_attn."} | SharedExperts.renames

    def completed(self, given: Config) -> Config:
        inside = given.get(_LINEAR) or {}
        if not isinstance(inside, dict) or inside.keys() - {*_INSIDE, *_LAYERS}:
            raise ConfigError(f"its {_LINEAR} should have no keys but {', '.join([*_INSIDE, *_LAYERS])}")
        return super().completed(
            given | {key: inside[name] for name, key in _INSIDE.items() if name in inside}
        )

    def has_part(self, part: str, config: Config) -> bool:
        return part in self.mixers(config)

    def mixers(self, config: Config) -> list[str]:
        inside, layers = config.get(_LINEAR) or {}, range(config["num_hidden_layers"])
        if config.get("layer_types"):
            return super().mixers(config)
        if not inside.keys() >= _LAYERS.keys():
            return ["nope" if layer and layer % 4 == 0 else "kda" for layer in layers]
        kinds = sorted((number - 1, mixer) for key, mixer in _LAYERS.items() for number in inside[key])
        if [layer for layer, _ in kinds] != list(layers):
            raise ConfigError(f"its {_LINEAR} must name each of its num_hidden_layers once")
        return [mixer for _, mixer in kinds]

    def write(self, model: Model) -> Config:
        """Under the names that Moonshot's own code and vLLM read."""
        config, numbers = super().write(model), range(1, model.num_layers + 1)
        inside = {name: config[key] for name, key in _INSIDE.items() if key in config}
        inside |= {key: [n for n in numbers if model.mixer(n - 1) == mixer] for key, mixer in _LAYERS.items()}
        spelt = {alias: config[key] for alias, key in self.aliases.items()}
        return config | spelt | {_LINEAR: inside}

    def stored_name(self, name: str) -> str:
        """`mlp` holds the dense blocks only."""
        name = super().stored_name(name)
        if ".experts." in name:
            name = name.replace("gate_proj", "w1").replace("down_proj", "w2").replace(".up_proj", ".w3")
        routed = any(f"mlp.{part}." in name for part in ("experts", "shared_experts", "gate"))
        return name.replace("mlp.", "block_sparse_moe.") if routed else name

    def other_spellings(self, stored: str) -> list[str]:
        return [stored.replace("mlp.", "block_sparse_moe.")]

    def stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1, 1, *shape, 1) if name.endswith("A_log") else shape

    def loaded_name(self, name: str, multimodal: bool) -> str:
        name = super().stored_name(name).replace("self_attn.f_", "self_attn.forget_gate.f_")
        return Family().loaded_name(name, multimodal)
