"""The neutral keys that this adapter carries out. One that core gains later is refused until it is listed."""

from primus_core.backend import Experiment, unlisted_keys

# Core does all that these ask.
_CORE = "version backend output data.* launch.* log.* env"
_SUPPORTED = {
    "": f"{_CORE} model train lora optimizer parallel checkpoint eval profile",
    "model": (
        "preset from init init_std num_layers hidden_size ffn_hidden_size num_heads num_kv_heads head_dim "
        "vocab_size max_positions tie_embeddings mixers window qkv_bias output_bias qk_norm qk_l2_norm "
        "attention_gate attention_sinks norm_eps zero_centered_norms rope_theta rope_fraction rope_adjacent "
        "rope_sections rope_scaling moe latent_attention delta_net mamba"
    ),
    "model.rope_scaling": "type factor original_positions low_freq_factor high_freq_factor mscale truncate",
    "model.moe": (
        "experts top_k ffn_hidden_size shared_ffn_hidden_size shared_gate dense_layers every score normalize "
        "scale groups top_groups expert_bias bias_update_rate balance_loss force_balance weigh_inputs "
        "linear_bias swiglu_limit"
    ),
    "model.latent_attention": "q_rank kv_rank rope_dim value_dim",
    "model.delta_net": "key_heads value_heads key_dim value_dim conv_width",
    "model.mamba": "expand head_dim state_dim groups conv_width residual_in_fp32",
    "train": "task steps epochs global_batch_size micro_batch_size precision kernels recompute seed deterministic",
    "lora": "from rank alpha dropout targets tokens",
    "optimizer": (
        "name lr min_lr warmup_steps schedule decay_steps cooldown_steps weight_decay beta1 beta2 eps clip_grad"
    ),
    "parallel": "tensor pipeline virtual_stages schedule context expert shard shard_ranks",
    "checkpoint": "enabled every keep from step",
    "eval": "every steps",
    "profile": "start_step steps nvtx memory",
}
LISTED = {f"{path}.{name}".lstrip(".") for path, names in _SUPPORTED.items() for name in names.split()}


def check_supported(experiment: Experiment) -> None:
    for key, _ in unlisted_keys(experiment, LISTED):
        problem = (
            "primus-core has this key and the installed primus-megatron does not. Upgrade primus-megatron."
        )
        raise experiment.error(problem, key)
