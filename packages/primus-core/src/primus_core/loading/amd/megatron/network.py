"""The overrides of a Megatron job that change the network."""

import re

from primus_core.config.experiment import Experiment
from primus_core.loading.amd.job import Job


def count_layers(job: Job) -> None:
    layers = job.read("num_layers", "int")
    if not layers or not str(job.values_of("model").get("model.preset")).startswith("zebra"):
        return
    why = "in a hybrid, Megatron counts a mixer and its feed-forward block as two layers"
    if layers % 2:
        job.refuse("num_layers", f"expected an even number: {why}")
    else:
        job.set("num_layers", {"model.num_layers": layers // 2}, why)


def judge(job: Job, draft: Experiment) -> None:
    model = draft.model
    plain = job.read("multi_latent_attention", "bool") is False and model.latent_attention
    if plain:
        # Megatron applies YaRN only inside latent attention.
        parts = {"model.latent_attention": None, "model.rope_scaling": None}
        job.set("multi_latent_attention", parts, "plain attention, with unscaled rotary positions")
    elif job.on("multi_latent_attention") and not model.latent_attention:
        job.refuse("multi_latent_attention", "this model has no latent attention. Give kv_lora_rank too")
    job.agree("multi_latent_attention")
    if model.moe:
        job.copy("moe_router_force_load_balancing", "model.moe.force_balance")
        _expert_layers(job, draft)
    job.idle("moe_router_force_load_balancing moe_layer_freq", "this model has no experts")
    if model.rope_scaling and model.rope_scaling.type == "yarn" and not plain:
        job.copy("original_max_position_embeddings", "model.rope_scaling.original_positions")
    job.idle("original_max_position_embeddings", "only YaRN reads this, and this model has none")
    if spec := job.raw("spec"):
        stack = str(spec[-1] if isinstance(spec, list) else spec).rpartition(" ")[2]
        if re.fullmatch(r"(mamba|(gdn_)?hybrid)_stack_spec(_no_te)?", stack) and (
            model.mamba or model.delta_net
        ):
            job.set("spec", {}, "the preset describes these layers, and no module is imported")
        else:
            job.refuse("spec", f"layers are not imported from a module ({stack}). Use the keys under `model`")
    job.agree("spec")
    _sinks(job)


def _expert_layers(job: Job, draft: Experiment) -> None:
    pattern = str(job.raw("moe_layer_freq") or "").replace(" ", "")
    first = re.fullmatch(r"\(?\[0\]\*(\d+)\+\[1\]\*(\d+)\)?", pattern)
    if pattern == "1":
        job.set("moe_layer_freq", {"model.moe.dense_layers": 0, "model.moe.every": 1})
    elif first and int(first[1]) + int(first[2]) == draft.model.num_layers:
        job.set("moe_layer_freq", {"model.moe.dense_layers": first[1], "model.moe.every": 1})
    expected = f"expected 1, or [0]*A+[1]*B where A + B is {draft.model.num_layers}. Or use model.moe.every"
    job.require("moe_layer_freq", "", expected)


def _sinks(job: Job) -> None:
    if job.read("use_sink_attention", "bool") is not None:
        job.set("use_sink_attention", {"model.attention_sinks": job.on("use_sink_attention")})
    if job.on("use_sink_attention") and (window := job.read("sink_sliding_window", "int")) is not None:
        alternate = job.read("sink_window_even_layers_only", "bool", True)
        mixers = ["attention"] if not window else ["sliding", "attention"] if alternate else ["sliding"]
        job.set("sink_sliding_window", {"model.window": window or None, "model.mixers": mixers})
        job.agree("sink_window_even_layers_only")
    job.idle("sink_sliding_window sink_window_*", "this needs use_sink_attention and sink_sliding_window")
