"""Small models in folders, saved by transformers, to start a run from."""

import copy
import json
import shlex
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.families import TINY_CONFIGS
from harness.oracle import open_model
from primus_core import load_experiment
from primus_core.model.huggingface import to_config

_TOWERS = {
    "qwen3_5_text": (
        "qwen3_5",
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
    "gemma3_text": (
        "gemma3",
        {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
    ),
    "llama4_text": (
        "llama4",
        {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
        | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def save_model(folder, family="qwen2", *, tower=False, **changes):
    """With `tower`, inside the class that also reads images."""
    torch.manual_seed(0)
    settings = copy.deepcopy(TINY_CONFIGS[family]) | {"initializer_range": 0.1} | changes
    if tower:
        kind, vision = _TOWERS[family]
        config = transformers.AutoConfig.for_model(kind, text_config=settings, vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(config, **_EAGER)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**settings), **_EAGER
        )
    model.save_pretrained(folder)
    return model.eval()


def save_noisy(folder, family, **options):
    """With no norm, bias or buffer left at its initial value, where a mix-up of two would not show."""
    save_model(folder, family, **options)
    tensors = load_file(f"{folder}/model.safetensors")
    noisy = {name: each + 0.2 * torch.randn_like(each) * (each.ndim == 1) for name, each in tensors.items()}
    save_file(noisy, f"{folder}/model.safetensors", {"format": "pt"})


def random_model(overrides, folder):
    """transformers' own model of `small.yaml`, with no tensor left at a value that would hide its misuse."""
    config = to_config(load_experiment("small.yaml", shlex.split(overrides)).model)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    for tensor in model.state_dict().values():
        tensor.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    return open_model(folder)


def save_ernie():
    """A family that only the manual's plugin knows."""
    torch.manual_seed(0)
    shape = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.Ernie4_5Config(**shape, num_attention_heads=4, head_dim=8, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("ernie_model")


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **values):
    Path(path).write_text(json.dumps(read_json(path) | values))
