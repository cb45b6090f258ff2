"""AMD's names for models, which differ by framework, as our presets."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from primus_core.config.presets import preset_files, preset_layers
from primus_core.errors import suggest
from primus_core.loading.amd.module import AmdModule

# A preset, and what differs from it.
type Variant = tuple[str, dict[str, Any]]

_GATED_DELTA_NET = {
    "model.mixers": ["delta_net"],
    "model.latent_attention": None,
    "model.mamba": None,
    "model.delta_net.key_heads": 8,
    "model.delta_net.value_heads": 16,
    "model.delta_net.key_dim": 64,
    "model.delta_net.value_dim": 64,
}
_SMALL_DELTA_NET = {"model.delta_net.key_heads": 4, "model.delta_net.value_heads": 8}
_KDA = {"model.mixers": ["kda"], "model.latent_attention": None, "model.mamba": None, "model.norm_eps": 1e-6}
_KDA |= {"model.kda.key_dim": 32, "model.kda.value_dim": 64}

# Names that spelling alone does not place.
_OTHER_NAMES: dict[str, Variant] = {
    "deepseek_v2_16B": ("deepseek_v2_lite", {}),
    # TorchTitan files all three sizes under V3.
    "deepseek_v3_16b": ("deepseek_v2_lite", {}),
    "deepseek_v3_236b": ("deepseek_v2", {}),
    "deepseek_v3_671b": ("deepseek_v3", {}),
    "deepseek_r1_distill_qwen_1.5B": (
        "qwen2.5_1.5B",
        {
            "model.tie_embeddings": False,
            "model.rope_theta": 10000,
            "data.tokenizer": "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",
        },
    ),
    "llama4_17Bx16E": ("llama4_17B16E", {}),
    "llama4_17Bx128E": ("llama4_17B128E", {}),
    "mamba_130M": ("mamba2_130M", {}),
    "mamba_370M": ("mamba2_370M", {}),
    "mixtral_8x7B_v0.1": ("mixtral_8x7B", {}),
    "mixtral_8x22B_v0.1": ("mixtral_8x22B", {}),
    "qwen3_235B_A22B_4layer": ("qwen3_235B_A22B", {"model.num_layers": 4}),
    "zebra_llama_1B_gdn": ("zebra_llama_1B", _GATED_DELTA_NET),
    "zebra_llama_1B_gdn_pure": ("zebra_llama_1B", _GATED_DELTA_NET | {"model.norm_eps": 1e-6}),
    "zebra_llama_1B_kda_pure": ("zebra_llama_1B", _KDA | {"model.kda.heads": 16}),
    "zebra_llama_300M_kda_pure": ("zebra_llama_300M", _KDA | {"model.kda.heads": 8}),
    "zebra_llama_300M_gdn_pure": ("zebra_llama_300M", _GATED_DELTA_NET | _SMALL_DELTA_NET),
    "zebra_llama_300M_gdn_hybrid": (
        "zebra_llama_300M",
        {key: value for key, value in _GATED_DELTA_NET.items() if key != "model.latent_attention"}
        | _SMALL_DELTA_NET
        | {"model.mixers": ["attention", "delta_net", "delta_net", "delta_net"]},
    ),
    "zebra_llama_300M_mamba_hybrid": ("zebra_llama_300M", {}),
}


def choose(amd: AmdModule) -> None:
    written = amd.read("model", "text", "null")
    stem = re.sub(r"\.ya?ml$", "", written)
    name = re.sub(r"(?i)-fp8$", "", stem)
    known: dict[str, Variant] = {each: (each, {}) for each in preset_files(Path.cwd())} | _OTHER_NAMES
    found = next((entry for each, entry in known.items() if _plain(each) == _plain(name)), None)
    if found is None and amd.typed("model") and Path(written).is_file():
        found = written, {}
    if found is None:
        hint = suggest(name, (each for each in known if _family(each) == _family(name)))
        amd.refuse("model", f"there is no model {name!r} here.{hint} `primus models` lists the presets.")
        return
    preset, changes = found
    precision = {"train.precision": "fp8"} if name != stem else {}
    amd.set("model", {"model.preset": preset, **changes, **precision})


def take_published_weights(amd: AmdModule) -> None:
    """A preset names its tokenizer, and that repository usually holds its weights as well."""
    chosen = amd.values_of("model")
    name, layers = preset_layers(replace(amd.given["model"], value=chosen["model.preset"]))
    tokenizer = layers[-1].get("data.tokenizer")
    source = chosen.get("data.tokenizer") or (tokenizer.value if tokenizer else "")
    if _family(name) in source.lower():
        amd.set("model", chosen | {"model.from": source}, "the published weights")
    elif amd.typed("model"):
        amd.differs("model", chosen, "no weights are named, so fine-tuning starts from random ones")
    else:
        amd.refuse_missing("hf_path", "fine-tuning this model needs the folder or id of its weights")


def _plain(name: str) -> str:
    return re.sub(r"[._-]", "", name).lower()


def _family(name: str) -> str:
    return re.split(r"[^a-z]", name.lower())[0]
