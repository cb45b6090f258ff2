"""Draws the shapes of this example, and makes a small Qwen3-VL with random weights to train on them."""

import json
import random
from pathlib import Path

import tokenizers
import transformers
from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent / "generated"
QUESTION = "What is this?"
COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (50, 80, 240)}
SHAPES = ("circle", "square", "triangle")
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TEMPLATE = Path(__file__).with_name("chat_template.jinja").read_text()


def draw(path: Path, chance: random.Random) -> str:
    """Returns what it drew."""
    colour, shape, side = chance.choice(list(COLOURS)), chance.choice(SHAPES), chance.randint(56, 72)
    image = Image.new("RGB", (side, side), (128, 128, 128))
    x, y = (side * chance.uniform(0.46, 0.54) for _ in "xy")
    r, pen = side * chance.uniform(0.34, 0.42), ImageDraw.Draw(image)
    fill = tuple(each + chance.randint(-15, 15) for each in COLOURS[colour])
    if shape == "triangle":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((x - r, y - r, x + r, y + r), fill)
    image.save(path)
    return f"{colour} {shape}"


def write_records(name: str, count: int) -> None:
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    chance = random.Random(name)
    with (FOLDER / f"{name}.jsonl").open("w") as file:
        for number in range(count):
            answer = draw(FOLDER / (path := f"{name}/{number}.png"), chance)
            messages = [
                {"role": "user", "content": f"<image>{QUESTION}"},
                {"role": "assistant", "content": answer},
            ]
            print(json.dumps({"messages": messages, "images": [path]}), file=file)


def write_model(folder: Path) -> None:
    words = tokenizers.ByteLevelBPETokenizer()
    text = [QUESTION, "user", "assistant", *(f"{colour} {shape}" for colour in COLOURS for shape in SHAPES)]
    words.train_from_iterator(text * 2, 320, special_tokens=SPECIAL, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(words.to_str()),
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    language = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    language |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3VLConfig(
        text_config=language | {"rope_parameters": {"mrope_section": [6, 5, 5]}},
        vision_config=tower | {"deepstack_visual_indexes": [0]},
        image_token_id=SPECIAL.index("<|image_pad|>"),
    )
    transformers.set_seed(0)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "merge_size": 2}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor |= {"size": {"shortest_edge": 32**2, "longest_edge": 256**2}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


if __name__ == "__main__":
    write_records("train", 1200)
    write_records("held_out", 60)
    write_model(FOLDER / "model")
    print(f"Wrote {FOLDER}")
