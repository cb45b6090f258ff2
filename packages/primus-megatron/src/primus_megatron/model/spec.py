"""The modules of each layer on the tuned path, as Megatron's layer spec."""

from functools import partial

from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp

from primus_core.training import Run
from primus_megatron.model.attention import RotaryAttention
from primus_megatron.model.experts import ExpertBlock
from primus_megatron.model.latent import LatentAttention
from primus_megatron.model.layer import FusedLayer, GatedMLP, RMSNorm, why_unfused
from primus_megatron.model.recurrent import DeltaNet, Mamba
from primus_megatron.model.softmax import CausalAttention


def stock_spec(config: TransformerConfig) -> ModuleSpec:
    if config.transformer_impl == "transformer_engine":
        return get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
    return get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization=config.normalization)


def tuned_spec(run: Run, config: TransformerConfig, layer: int) -> ModuleSpec:
    model, spec = run.experiment.model, stock_spec(config)
    parts = spec.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    parts.self_attention = _mixer(run, config, layer, parts.self_attention)
    linears = parts.mlp.keywords["submodules"]
    if model.has_experts(layer):
        parts.mlp = partial(ExpertBlock, model, linears)
    elif model.ffn_hidden_size:
        parts.mlp = partial(GatedMLP.as_mlp_submodule, linears)
    else:
        parts.pre_mlp_layernorm, parts.mlp, parts.mlp_bda = IdentityOp, IdentityOp, IdentityFuncOp
    if setting := why_unfused(config):
        run.kernel("add_rms_norm", "megatron", f"{setting} needs Megatron's own residual add")
    else:
        spec.module = FusedLayer
    return spec


def _mixer(run: Run, config: TransformerConfig, layer: int, attention: ModuleSpec) -> ModuleSpec:
    model = run.experiment.model
    if model.mixer(layer) == "delta_net":
        fused = run.experiment.native.get("pre_gated_delta_rule_impl") != "unfused"
        return ModuleSpec(DeltaNet, {"model": model, "fused": fused})
    if model.mixer(layer) == "mamba":
        return ModuleSpec(Mamba, {"model": model})
    if model.latent_attention:
        return ModuleSpec(LatentAttention, {"model": model})
    attention.module, attention.params["model"] = RotaryAttention, model
    if model.qk_norm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = RMSNorm
    if config.attention_backend.name == "local":
        run.kernel("sdpa", "megatron", "attention_backend is local")
    else:
        attention.submodules.core_attention = partial(CausalAttention, model)
    return attention
