"""Building one pipeline stage of the model."""

from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.training import get_args
from torch import Tensor

from primus_core.training import Run, rotary_frequencies
from primus_megatron.model.attention import CausalAttention, RotaryAttention
from primus_megatron.model.layer import FusedLayer, GatedMLP, RMSNorm, why_unfused
from primus_megatron.model.weights import load_weights


class _PositionsGPT(GPTModel):
    """Hands the layers the tokens' positions, in the place of a table of rotary angles."""

    def _preprocess(self, input_ids: Tensor, position_ids: Tensor, **inputs: Any) -> tuple[Any, ...]:
        embedded, _, *rest = super()._preprocess(input_ids, position_ids, **inputs)
        return embedded, position_ids, *rest


def build_stage(
    run: Run, fused_loss: bool, *, pre_process: bool, post_process: bool, config: TransformerConfig, pg_collection: Any,
    vp_stage: int | None = None,
) -> GPTModel:  # fmt: skip
    """Megatron's model provider."""
    model, args = run.experiment.model, get_args()
    tuned = run.experiment.train.kernels != "stock"
    spec = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization=config.normalization)
    if tuned:
        layers = get_num_layers_to_build(config, vp_stage, pg_collection.pp.rank())
        spec = TransformerBlockSubmodules([_tune(spec, config, run)] * layers, RMSNorm)
    stage = (_PositionsGPT if tuned else GPTModel)(
        config=config,
        transformer_layer_spec=spec,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        logit_dtype=args.logit_dtype,
        share_embeddings_and_output_weights=model.tie_embeddings,
        position_embedding_type="none" if tuned else "rope",
        pg_collection=pg_collection,
        vp_stage=vp_stage,
    )
    # An attribute and not a buffer, which would be cast to bf16 with the weights.
    frequencies = torch.from_numpy(rotary_frequencies(model)).to(torch.cuda.current_device())
    if tuned:
        for layer in stage.decoder.layers:
            layer.self_attention.frequencies = frequencies
            layer.leaves_sum = (
                config.recompute_granularity != "full" and layer is not stage.decoder.layers[-1]
            )
    else:
        stage.rotary_pos_emb.inv_freq = frequencies
    if fused_loss and pre_process:
        # The flag makes a tied embedding build a dense gradient, to join one that the fused loss never makes.
        vars(stage.embedding.word_embeddings.weight).pop("zero_out_wgrad", None)
    if weights := run.first_weights():
        load_weights(stage, model, weights)
    return stage


def _tune(spec: ModuleSpec, config: TransformerConfig, run: Run) -> ModuleSpec:
    parts, attention = spec.submodules, spec.submodules.self_attention
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    parts.mlp = partial(GatedMLP.as_mlp_submodule, **parts.mlp.keywords)
    attention.module = RotaryAttention
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = RMSNorm
    if config.attention_backend.name == "local":
        run.kernel("attention", "megatron", "attention_backend is local")
    else:
        attention.submodules.core_attention = CausalAttention
    if setting := why_unfused(config):
        run.kernel("add_rms_norm", "megatron", f"{setting} needs Megatron's own residual add")
    else:
        spec.module = FusedLayer
    return spec
