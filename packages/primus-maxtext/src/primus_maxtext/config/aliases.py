"""The one table between neutral keys and MaxText's names for them."""

from typing import Any

from primus_core.backend import Alias


def _never(value: Any) -> Any:
    return 0 if value in (None, "-1") else value


def _precision(dtype: Any) -> str:
    if dtype not in ("float32", "bfloat16"):
        raise ValueError(f"expected float32 or bfloat16; got {dtype!r}")
    return "fp32" if dtype == "float32" else "bf16"


# MaxText gets the neutral value as it is.
DIRECT = (
    Alias("model.num_layers", "base_num_decoder_layers"),
    Alias("model.hidden_size", "base_emb_dim"),
    Alias("model.ffn_hidden_size", "base_mlp_dim"),
    Alias("model.num_heads", "base_num_query_heads"),
    Alias("model.num_kv_heads", "base_num_kv_heads"),
    Alias("model.head_dim", "head_dim"),
    Alias("model.vocab_size", "vocab_size"),
    Alias("model.tie_embeddings", "logits_via_embedding"),
    Alias("model.qkv_bias", "attention_bias"),
    Alias("model.qk_norm", "use_qk_norm"),
    Alias("model.norm_eps", "normalization_layer_epsilon"),
    Alias("data.seq_length", "max_target_length"),
    Alias("train.steps", "steps"),
    Alias("train.seed", "init_weights_seed"),
    Alias("train.z_loss", "z_loss_multiplier"),
    Alias("optimizer.name", "opt_type"),
    Alias("optimizer.lr", "learning_rate"),
    Alias("optimizer.weight_decay", "adam_weight_decay"),
    Alias("optimizer.beta1", "adam_b1"),
    Alias("optimizer.beta2", "adam_b2"),
    Alias("optimizer.eps", "adam_eps"),
    Alias("optimizer.clip_grad", "gradient_clipping_threshold"),
    Alias("parallel.tensor", "ici_tensor_parallelism"),
    Alias("parallel.context", "ici_context_parallelism"),
    Alias("parallel.expert", "ici_expert_parallelism"),
    Alias("log.every", "log_period"),
)

# Names that users may write, whose value core or the backend consumes.
INDIRECT = (
    Alias("model.rope_theta", "rope_max_timescale"),
    Alias("model.max_positions", "max_position_embeddings"),
    Alias("model.moe.experts", "num_experts"),
    Alias("model.moe.top_k", "num_experts_per_tok"),
    Alias("model.moe.ffn_hidden_size", "base_moe_mlp_dim"),
    Alias("model.moe.dense_layers", "first_num_dense_layers"),
    Alias("model.moe.scale", "routed_scaling_factor"),
    Alias("model.moe.bias_update_rate", "routed_bias_update_rate"),
    Alias("model.latent_attention.q_rank", "q_lora_rank"),
    Alias("model.latent_attention.kv_rank", "kv_lora_rank"),
    Alias("model.latent_attention.rope_dim", "qk_rope_head_dim"),
    Alias("model.latent_attention.value_dim", "v_head_dim"),
    Alias("model.window", "sliding_window_size"),
    Alias("data.mask_eos", "eod_mask_loss"),
    Alias("train.precision", "dtype", to_neutral=_precision),
    Alias("optimizer.schedule", "lr_schedule_type"),
    Alias("parallel.pipeline", "ici_pipeline_parallelism"),
    Alias("checkpoint.enabled", "enable_checkpointing"),
    Alias("checkpoint.every", "checkpoint_period"),
    Alias("checkpoint.keep", "max_num_checkpoints_to_keep", to_neutral=_never),
    Alias("eval.every", "eval_interval", to_neutral=_never),
    Alias("eval.steps", "eval_steps"),
    Alias("profile.steps", "profiler_steps"),
    Alias("log.tensorboard", "enable_tensorboard"),
)

ALIASES = DIRECT + INDIRECT
