"""The neutral keys that this adapter carries out. One that core gains later is refused until it is listed."""

from collections.abc import Iterator
from typing import Any

from primus_core.backend import Experiment, unlisted_keys

# Core does all that these ask.
_CORE = "version backend output data.* launch.* log.* env"
_SUPPORTED = {
    "": f"{_CORE} model train optimizer parallel checkpoint eval profile",
    "model": (
        "preset from init init_std num_layers hidden_size ffn_hidden_size num_heads num_kv_heads head_dim "
        "vocab_size max_positions tie_embeddings qkv_bias qk_norm norm_eps rope_theta rope_scaling "
        "moe latent_attention mixers window output_bias attention_sinks qk_l2_norm rope_adjacent"
    ),
    "model.rope_scaling": "type factor original_positions low_freq_factor high_freq_factor mscale truncate",
    "model.moe": (
        "experts top_k ffn_hidden_size shared_ffn_hidden_size dense_layers every score normalize scale groups "
        "top_groups expert_bias bias_update_rate balance_loss force_balance weigh_inputs "
        "linear_bias swiglu_limit"
    ),
    "model.latent_attention": "q_rank kv_rank rope_dim value_dim",
    "train": "task steps epochs global_batch_size micro_batch_size precision kernels recompute seed deterministic",
    "optimizer": (
        "lr min_lr warmup_steps schedule decay_steps cooldown_steps weight_decay beta1 beta2 eps clip_grad"
    ),
    "parallel": "tensor pipeline virtual_stages schedule context expert shard shard_ranks",
    "checkpoint": "enabled every keep from step",
    "eval": "every steps",
    "profile": "start_step steps nvtx memory",
}
_ROPE_SCALINGS = ("linear", "llama3", "yarn")
_MIXERS = ("attention", "sliding", "chunked", "unrotated")


def check_supported(experiment: Experiment) -> None:
    for key, value in _unsupported(experiment):
        inner = [f"{key}.{name}" for name in getattr(type(value), "model_fields", ())]
        what = "this" if inner or isinstance(value, bool) else value
        raise experiment.error(
            f"{what} is not supported on TorchTitan. The megatron backend has it.",
            *(key, *inner, "model.preset", "model.from") if key.startswith("model.") else (key, *inner),
        )
    model = experiment.model
    if not (model.ffn_hidden_size or all(map(model.has_experts, range(model.num_layers)))):
        problem = (
            "a layer with no feed-forward block is not supported on TorchTitan. The megatron backend has it."
        )
        raise experiment.error(problem, "model.ffn_hidden_size")


def _unsupported(experiment: Experiment) -> Iterator[tuple[str, Any]]:
    model = experiment.model
    yield from (("model.mixers", each) for each in model.mixers if each not in _MIXERS)
    if model.rope_scaling and model.rope_scaling.type not in _ROPE_SCALINGS:
        yield "model.rope_scaling.type", model.rope_scaling.type
    listed = {f"{path}.{name}".lstrip(".") for path, names in _SUPPORTED.items() for name in names.split()}
    yield from unlisted_keys(experiment, listed)
