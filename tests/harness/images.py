"""Small models that read images, conversations with images, and transformers' own way to train on them."""

import copy
import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from harness.chats import write_records, write_tokenizer
from harness.families import TINY_CONFIGS

SPECIAL = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
PAD = 4
_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.2}
_VL = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
_VL |= {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {"mrope_section": [4, 2, 2], "rope_theta": 50.0},
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "router_aux_loss_coef": 0.0,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2, "vocab_size": 320}
_HYBRID |= {"rope_parameters": {"mrope_section": [2, 1, 1], "rope_theta": 50.0}}
TEXT_CONFIGS = {
    "qwen3_5": TINY_CONFIGS["qwen3_5_text"] | _HYBRID,
    "qwen3_5_moe": TINY_CONFIGS["qwen3_5_moe_text"] | _HYBRID | _EXPERTS,
    "qwen3_vl": _VL,
    "qwen3_vl_moe": _VL | _EXPERTS,
}
ONLY_WITH_TOWER = {
    f"{kind}_text": TEXT_CONFIGS[kind] | {"model_type": f"{kind}_text", "num_hidden_layers": 2}
    for kind in ("qwen3_vl", "qwen3_vl_moe")
}
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def save_seeing_model(folder, kind):
    """With the published chat template, as TRL ships it."""
    torch.manual_seed(0)
    text = copy.deepcopy(TEXT_CONFIGS[kind]) | {"num_hidden_layers": 4, "initializer_range": 0.1}
    tower = _TOWER | ({"deepstack_visual_indexes": [0, 1]} if "_vl" in kind else {})
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=tower, image_token_id=PAD
    )
    transformers.AutoModelForImageTextToText.from_config(config, **_EAGER).save_pretrained(folder)
    template = (_TEMPLATES / ("qwen3_vl.jinja" if "_vl" in kind else "qwen3_5_nothink.jinja")).read_text()
    write_tokenizer(folder, template, SPECIAL)
    processor = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2, "image_mean": [0.5] * 3}
    processor |= {"image_std": [0.5] * 3, "size": {"shortest_edge": 128, "longest_edge": 1200}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))


def open_seeing_model(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float64, output_loading_info=True, **_EAGER
    )
    assert not any(report.values()), report
    model.model.visual.requires_grad_(False)
    return model


def draw_noise(path, height, width, mode="RGB", **options):
    values = np.random.default_rng([height, width]).integers(256, size=(height, width, 4), dtype=np.uint8)
    Image.fromarray(values).convert(mode).save(path, **options)
    return str(path)


def asked(*content, answer="the end"):
    """A string with a dot in it is an image's path."""
    parts = [
        {"type": "image", "image": each} if "." in each else {"type": "text", "text": each}
        for each in content
    ]
    return [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def write_mixed_sizes():
    """Images that are scaled up, down and not at all, in several modes, two in a message, and in a later turn."""
    sideways = Image.Exif()
    sideways[0x0112] = 6
    draw_noise("wide.png", 16, 40), draw_noise("tall.jpg", 21, 43, exif=sideways)
    (
        draw_noise("tiny.png", 5, 7, "L"),
        draw_noise("large.png", 90, 61, "RGBA"),
        draw_noise("few.gif", 24, 17, "P"),
    )
    conversations = [
        asked("wide.png", "one"),
        asked("two", "tall.jpg", answer="sum of two"),
        asked("tiny.png", "and", "large.png", "is"),
        asked("text alone", answer="one and one"),
        [*asked("few.gif", "the"), *asked("wide.png", answer="two")],
        asked("large.png", "tiny.png", answer="is one"),
        asked("of", "few.gif", answer="the sum is two"),
    ]
    write_records("mixed.jsonl", [{"messages": each} for each in conversations])
    return conversations


def model_inputs(folder, messages):
    """As the processor makes them. That class needs torchvision, for videos."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    paths = [part["image"] for each in messages for part in each["content"] if part["type"] == "image"]
    first, *rest = tokenizer.apply_chat_template(messages, tokenize=False).split("<|image_pad|>")
    inputs = {}
    if paths:
        images = [transformers.image_utils.load_image(each) for each in paths]
        inputs = dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(images=images, return_tensors="pt"))
        for grid, after in zip(inputs["image_grid_thw"], rest, strict=True):
            first += "<|image_pad|>" * (int(grid.prod()) // 4) + after
    ids = torch.tensor([tokenizer.encode(first.removesuffix("\n"), add_special_tokens=False)])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == PAD).int()}


def loss_on(model, batch, folder, conversations):
    """Takes from the batch only which conversations it has, and which of their tokens are trained."""
    prefixes = [each[:end] for each in conversations for end in range(2, len(each) + 1, 2)]
    known = {
        tuple(each["input_ids"][0, :-1].tolist()): each
        for each in (model_inputs(folder, p) for p in prefixes)
    }
    total, segments = 0, batch.padding if batch.segments is None else batch.segments
    for row, marks in enumerate(segments):
        for own in (marks == each for each in np.unique(marks[~batch.padding[row]])):
            inputs = known[tuple(batch.tokens[row, own].tolist())]
            logits = model(**inputs, use_cache=False).logits[0, :-1]
            losses = torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, 1:], reduction="none")
            total = total + losses[torch.from_numpy(batch.loss_mask[row, own])].sum()
    return total / int(batch.loss_mask.sum())
