"""An adapter's values: its first ones, merged into the model, and as the files that PEFT reads."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from primus_core.model.description import Model
from primus_core.model.families import Family
from primus_core.model.huggingface import family_in, to_config
from primus_core.model.storage import module_name, stack_of
from primus_core.model.tensors import EXPERT_BIAS, Shapes
from primus_core.model.weights import Weights, generator_for

_PREFIX = "base_model.model."


def first_adapter(shapes: Shapes, seed: int) -> Weights:
    """As in PEFT, A is uniform within `1 / sqrt(inputs)` and B is zero. Each comes from the seed and its name."""

    def draw(name: str) -> NDArray[np.float32]:
        shape = shapes[name]
        if name.endswith("lora_B"):
            return np.zeros(shape, np.float32)
        return (2 * generator_for(seed, name).random(shape, np.float32) - 1) * np.float32(shape[-1] ** -0.5)

    return draw


def merged(base: Weights, adapter: Weights, shapes: Shapes, scale: float) -> Weights:
    """Summed in fp32, and rounded once to the type that the adapter was trained in."""
    adapter = lru_cache(maxsize=4)(adapter)
    dtype = adapter(next(iter(shapes))).dtype

    def read(name: str) -> NDArray[Any]:
        place, weight = stack_of(name), base(name)
        linear = place.stored.removesuffix(".weight")
        if f"{linear}.lora_A" not in shapes:
            return weight if name.endswith(EXPERT_BIAS) else weight.astype(dtype)
        down, up = (adapter(f"{linear}.lora_{part}") for part in "AB")
        if place.expert is not None:
            down, up = down[place.expert], place.view(up[place.expert])
        change = up.astype(np.float32) @ down.astype(np.float32)
        return np.asarray(weight.astype(np.float32) + np.float32(scale) * change, dtype)

    return read


def write_peft(folder: Path, model: Model, adapter: Weights, shapes: Shapes, config: dict[str, Any]) -> None:
    """`config` holds PEFT's settings, to which this adds the targets."""
    family, tensors = family_in(to_config(model)), {}
    modules: list[str] = []
    stacks: list[str] = []
    for name in [name.removesuffix(".lora_A") for name in shapes if name.endswith(".lora_A")]:
        linear, down, up = module_name(name, family), adapter(f"{name}.lora_A"), adapter(f"{name}.lora_B")
        (modules if down.ndim == 2 else stacks).append(linear)
        if down.ndim == 3:
            linear, down, up = _stacked(linear, down, up, family)
        tensors[f"{_PREFIX}{linear}.lora_A.weight"] = np.ascontiguousarray(down)
        tensors[f"{_PREFIX}{linear}.lora_B.weight"] = np.ascontiguousarray(up)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    # With experts, a bare `gate_proj` would have PEFT look for the routed ones' too.
    shortened = r"^.*\.layers\.\d+\." if model.moe else r"^.*\."
    config = config | {"target_modules": sorted({re.sub(shortened, "", name) for name in modules})}
    if stacks:
        # PEFT cannot drop the inputs of a stack, and refuses an adapter that asks for it.
        config |= {
            "target_parameters": sorted({re.sub(shortened, "", name) for name in stacks}),
            "lora_dropout": 0.0,
        }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _stacked(
    linear: str, down: NDArray[Any], up: NDArray[Any], family: Family
) -> tuple[str, NDArray[Any], NDArray[Any]]:
    """PEFT wraps the experts' module once for each stack, and folds the experts into the rank."""
    experts, _, stack = linear.rpartition(".")
    if stack == "gate_up_proj" and family.stacked_experts == "alternating":
        up = np.stack(np.split(up, 2, 1), 2).reshape(up.shape)
    if family.model_type == "llama4_text":
        # Its stacks are [expert, in, out] and do not say so, so PEFT takes inputs for outputs.
        down, up = up.transpose(0, 2, 1), down.transpose(0, 2, 1)
    wrapper = f"{experts}.base_layer" if stack == "gate_up_proj" else experts
    return wrapper, down.reshape(-1, down.shape[-1]), up.transpose(1, 2, 0).reshape(up.shape[1], -1)
