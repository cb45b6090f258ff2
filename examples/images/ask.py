"""Shows an export each held-out drawing, with transformers alone: `python ask.py FOLDER`."""

import json
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

FOLDER = Path(__file__).parent / "generated"


def accuracy(export: str) -> float:
    model = transformers.AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)
    # AutoProcessor joins these two, and needs torchvision.
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    processor = Qwen2VLImageProcessorPil.from_pretrained(export)
    records, right = [json.loads(line) for line in (FOLDER / "held_out.jsonl").read_text().splitlines()], 0
    for record in records:
        question, answer = (each["content"].removeprefix("<image>") for each in record["messages"])
        pixels = processor(images=[Image.open(FOLDER / record["images"][0])], return_tensors="pt")
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = int(pixels["image_grid_thw"].prod()) // processor.merge_size**2
        ids = torch.tensor([tokenizer.encode(prompt.replace("<|image_pad|>", "<|image_pad|>" * tokens))])
        kinds = (ids == model.config.image_token_id).int()
        said = model.generate(
            input_ids=ids, mm_token_type_ids=kinds, **pixels, max_new_tokens=8, do_sample=False
        )
        right += tokenizer.decode(said[0, ids.size(1) :], skip_special_tokens=True) == answer
    return right / len(records)


if __name__ == "__main__":
    print(f"{accuracy(sys.argv[1]):.0%} of the held-out drawings are named rightly")
