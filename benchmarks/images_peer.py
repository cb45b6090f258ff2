"""Fine-tuning on images with transformers, as fast as we know how to make it. `images.py` runs this.

It takes Primus's rows, so the first step's loss and gradient norm must agree. Images are decoded, and the inputs are on
the device, before the clock starts. On a GPU it has fla's delta rule and convolution, and Liger's norms, SwiGLU and
loss, with no logits for prompts. `packed` joins the samples, with FlashAttention 2's variable-length kernel.
"""

import json
import sys
import time

import numpy as np
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers_peer import MasterAdamW

from primus_core import load_experiment
from primus_core.data.prepare import prepared_batches
from primus_core.data.sources import find_sources


def tuned_loss(current):
    """Also puts the fast kernels in place. `current` has the `offsets` of the samples that are being run."""
    from finetuning_peer import summed_loss
    from fla.modules.convolution import causal_conv1d
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5
    from torch.nn.attention.varlen import varlen_attn

    def attention(module, query, key, value, mask, *, scaling, **unused):
        q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
        offsets, longest = current["offsets"], current["longest"]
        return varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=scaling, window_size=(-1, 0))[
            None
        ], None

    def convolution(x, weight, bias=None, activation=None, **unused):
        return causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=current["offsets"])[0].mT

    apply_liger_kernel_to_qwen3_5(rope=False)
    transformers.AttentionInterface.register("packed", attention)
    modeling_qwen3_5.causal_conv1d_fn = convolution
    return lambda *inputs: summed_loss("tuned", *inputs)


def plain_loss(head, hidden, trained, targets):
    return torch.nn.functional.cross_entropy((hidden[trained] @ head.T).float(), targets, reduction="sum")


def pieces(batch, packed, device):
    """What each forward pass takes, without the padding."""
    sample = batch.segments + np.arange(len(batch.tokens))[:, None] * batch.tokens.shape[1]
    real = ~batch.padding
    for own in [real] if packed else [sample == each for each in np.unique(sample[real])]:
        numbers = batch.images.of_token[own]
        values, grids = zip(
            *(batch.images.patches(each) for each in np.unique(numbers[numbers >= 0])), strict=True
        )
        offsets = np.append(np.flatnonzero(np.diff(sample[own], prepend=-1)), own.sum()).astype(np.int32)
        arrays = {"input_ids": batch.tokens[own][None], "position_ids": batch.positions[:, own][:, None]}
        arrays |= {"pixel_values": np.concatenate(values), "image_grid_thw": np.concatenate(grids)}
        arrays |= {"offsets": offsets, "trained": np.flatnonzero(batch.loss_mask[own])}
        arrays |= {"targets": batch.targets[own & batch.loss_mask]}
        on_device = {name: torch.from_numpy(each).to(device) for name, each in arrays.items()}
        yield on_device | {"longest": int(np.diff(offsets).max())}


def main(variant, file, *overrides):
    experiment, current, packed = load_experiment(file, overrides), {}, variant == "packed"
    train, device = experiment.train, "cpu" if experiment.launch.device == "cpu" else "cuda"
    summed_loss = plain_loss if device == "cpu" else tuned_loss(current)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        experiment.model.from_,
        dtype=torch.float32 if train.precision == "fp32" else torch.bfloat16,
        attn_implementation={"text_config": "packed" if packed else "sdpa", "vision_config": "sdpa"},
    ).to(device)
    model.train().model.visual.requires_grad_(False)
    optimizer = MasterAdamW([each for each in model.parameters() if each.requires_grad], experiment.optimizer)
    batches, steps = prepared_batches(find_sources(experiment), experiment), []
    for step in range(train.steps):
        rows = range(step * train.global_batch_size, (step + 1) * train.global_batch_size)
        passes = [
            each
            for first in range(0, len(rows), train.micro_batch_size)
            for each in pieces(batches.train(rows[first : first + train.micro_batch_size]), packed, device)
        ]
        count = sum(len(each["targets"]) for each in passes)
        began, total = time.perf_counter(), 0
        for inputs in passes:
            current |= {name: inputs.pop(name) for name in ("offsets", "longest")}
            trained, targets = inputs.pop("trained"), inputs.pop("targets")
            bounds = {"cu_seq_lens_q": current["offsets"]} if packed else {}
            hidden = model.model(**inputs, **bounds, use_cache=False).last_hidden_state[0]
            loss = summed_loss(model.lm_head.weight, hidden, trained, targets) / count
            loss.backward()
            total += loss.detach()
        figures = {"grad_norm": float(optimizer.step()), "loss": float(total)}  # waits for the GPU
        figures |= {"seconds": time.perf_counter() - began, "tokens": batches.count_tokens(rows)}
        steps.append(figures | {"peak_memory": torch.cuda.max_memory_allocated()})
    print(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
