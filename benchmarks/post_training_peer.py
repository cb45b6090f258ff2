"""DPO and distillation on TRL and Liger, as fast as we know how to make them. `post_training.py` runs this.

It starts from Primus's weights and takes its rows, so the first step's loss and gradient norm must agree. The
trainers' own loss runs in a bare loop, on batches that are on the device before the clock starts. Nothing is padded or
recomputed, and the reference's log-probabilities are found beforehand, so there is no second model. The variants:

    autocast   TRL's mixed precision: `bf16=True` on fp32 weights
    bf16       `dtype=bfloat16`: weights, gradients and Adam's moments in bf16, which Primus does not offer
    tuned      bf16 weights with fp32 master copies and gradients, as Primus has. TRL needs DeepSpeed for that

Each has Liger's layers, or with `-compiled` each layer under `torch.compile`, as in Accelerate's regional compilation.
With `distill.teacher_precision=fp8`, torchao quantizes the teacher's linear layers, with a scale for each row.
"""

import json
import sys
import tempfile
import time

import datasets
import tokenizers
import torch
import transformers
import trl
from liger_kernel.transformers import _apply_liger_kernel_to_instance
from transformers_peer import MasterAdamW

from primus_core import load_experiment
from primus_core.data.prepare import prepared_batches
from primus_core.data.sources import find_sources

TORCHAO_TUNING = {"coordinate_descent_tuning": True, "coordinate_descent_check_all_directions": True}


def quantize_to_fp8(layers):
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    # Its tuning goes to the teacher's compiler alone, since it takes minutes for each model.
    recipe = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    quantize_(layers, recipe)


def open_model(folder, dtype, device, compiled, fp8=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)
    if fp8:
        quantize_to_fp8(model.model.layers)
    if compiled:
        for layer in model.model.layers:
            layer.compile(dynamic=False, options=TORCHAO_TUNING if fp8 else None)
    elif device == "cuda":
        _apply_liger_kernel_to_instance(model=model, fused_linear_cross_entropy=False)
    return model


def make_trainer(experiment, model, autocast, compiled, scratch):
    """A trainer needs a data set and a tokenizer, which the loop does not use."""
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, eos_token="a", pad_token="a"
    )
    settings = {"output_dir": scratch, "report_to": [], "gradient_checkpointing": False}
    settings |= {"bf16": autocast, "use_cpu": model.device.type == "cpu"}
    data = datasets.Dataset.from_list([{"prompt": "a", "chosen": "a", "rejected": "a"}] * 8)
    inputs = {"train_dataset": data, "processing_class": tokenizer}
    if not experiment.distill:
        return trl.DPOTrainer(model, args=trl.DPOConfig(**settings, precompute_ref_log_probs=True), **inputs)
    fp8 = experiment.distill.teacher_precision == "fp8"
    teacher = open_model(experiment.distill.teacher, torch.bfloat16, model.device.type, compiled, fp8)
    return trl.DistillationTrainer(model, teacher, trl.DistillationConfig(**settings, beta=0), **inputs)


def as_inputs(batch, pairs, device):
    """Each sample as a row of its own."""
    length = int(batch.positions.max()) + 1
    tokens, targets, mask = (
        torch.from_numpy(each).view(-1, length).to(device)
        for each in (batch.tokens, batch.targets, batch.loss_mask)
    )
    ids, trained = torch.cat([tokens[:, :1], targets], 1), torch.nn.functional.pad(mask, (1, 0)).long()
    if pairs:
        ids, trained = (torch.cat([each[0::2], each[1::2]]) for each in (ids, trained))
        return {"input_ids": ids, "completion_mask": trained, "attention_mask": torch.ones_like(ids)}
    prompt, answer = ids.tensor_split([int(trained[0].argmax())], 1)
    parts = {"prompt": prompt, "completion": answer}
    return {f"{name}_ids": each for name, each in parts.items()} | {
        f"{name}_mask": torch.ones_like(each) for name, each in parts.items()
    }


def timed(work, device):
    began = time.perf_counter()
    result = work()
    getattr(torch, device).synchronize()
    return result, time.perf_counter() - began


def main(variant, file, *overrides):
    experiment = load_experiment(file, overrides)
    train, settings, pairs = experiment.train, experiment.optimizer, not experiment.distill
    precision, compiled = variant.removesuffix("-compiled"), variant.endswith("-compiled")
    device, autocast = "cpu" if experiment.launch.device == "cpu" else "cuda", precision == "autocast"
    batches = prepared_batches(find_sources(experiment), experiment)
    model = open_model(
        experiment.model.from_, torch.float32 if autocast else torch.bfloat16, device, compiled
    )
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(experiment, model, autocast, compiled, scratch)
    weights, model = list(model.parameters()), trainer.accelerator.prepare(model).train()
    if precision != "tuned":
        adam = torch.optim.AdamW(weights, settings.lr, weight_decay=0, fused=True)

        def update():
            norm = torch.nn.utils.clip_grad_norm_(weights, settings.clip_grad)
            adam.step()
            adam.zero_grad()
            return norm
    else:
        update = MasterAdamW(weights, settings).step

    def score(micro_batches):
        for inputs in micro_batches if pairs else ():
            inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = trainer.compute_ref_log_probs(
                model, inputs
            )

    def step(micro_batches):
        total = 0
        for inputs in micro_batches:
            loss = trainer.compute_loss(model, inputs) / len(micro_batches)
            loss.backward()
            total += loss.detach()
        return {"grad_norm": float(update()), "loss": float(total)}

    rows = range(train.steps * train.global_batch_size)
    every = [
        as_inputs(batches.train(rows[first : first + train.micro_batch_size]), pairs, device)
        for first in rows[:: train.micro_batch_size]
    ]
    steps = [
        every[first : first + len(every) // train.steps]
        for first in range(0, len(every), len(every) // train.steps)
    ]
    reference = [timed(lambda each=each: score(each), device)[1] for each in steps]
    report = []
    for micro_batches, reference_seconds in zip(steps, reference, strict=True):
        figures, seconds = timed(lambda each=micro_batches: step(each), device)
        figures |= {
            "seconds": seconds,
            "reference_seconds": reference_seconds,
            "tokens": experiment.tokens_per_step,
        }
        report.append(figures | {"peak_memory": torch.cuda.max_memory_allocated()})
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
