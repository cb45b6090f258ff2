"""Fine-tuning steps on one GPU, whole and with LoRA: Primus beside transformers with PEFT and Liger.

uv run --group bench benchmarks/finetuning.py [overrides]
"""

import argparse
import json
import statistics
import sys
import tempfile
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
from runs import WORKLOADS, peer_steps, train

from primus_core import load_experiment

WORKLOAD = WORKLOADS / "finetuning.yaml"
WARMUP_STEPS = 2
SHORTEST, LONGEST, PROMPT_SHARE = 50, 2000, 0.25
METHODS = {"lora": ["lora.rank=16"], "full": []}


def write_samples(path, experiment):
    """Random tokens, enough that no row comes twice."""
    draw, length = np.random.default_rng(0), experiment.data.seq_length
    left = experiment.train.steps * experiment.train.global_batch_size * length
    with path.open("w") as stream:
        while left > 0:
            size = draw.integers(SHORTEST, min(LONGEST, length), endpoint=True)
            tokens, prompt = (
                draw.integers(experiment.model.vocab_size, size=size).tolist(),
                int(size * PROMPT_SHARE),
            )
            print(json.dumps({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]}), file=stream)
            left -= size - 1


def on_primus(*overrides):
    with tempfile.TemporaryDirectory() as scratch:
        return train(WORKLOAD, Path(scratch, "run"), *overrides)["step"]


def on_peer(variant, *overrides):
    return peer_steps("finetuning_peer.py", variant, WORKLOAD, *overrides)


STACKS = {
    "liger-tuned": partial(on_peer, "tuned"),
    "liger-large-chunks": partial(on_peer, "large-chunks"),
    "liger-default": partial(on_peer, "default"),
    "primus": on_primus,
    "primus-flash-attention": partial(on_primus, "attention_backend=flash"),
}


def speed(steps):
    return statistics.median(step["tokens"] / step["seconds"] for step in steps[WARMUP_STEPS:])


def compare(method, stacks, overrides):
    """Prints a row for each stack, and returns the steps of those that ran."""
    results = {}
    for name in stacks:
        try:
            steps = results[name] = STACKS[name](*METHODS[method], *overrides)
        except RuntimeError as error:
            print(f"| {method} | {name} | failed | | | | |", flush=True)
            print(error, file=sys.stderr)
            continue
        peer = results.get("liger-tuned")
        ratio = f"{speed(steps) / speed(peer):.2f}x" if peer else ""
        print(
            f"| {method} | {name} | {speed(steps):,.0f} | {ratio} | {steps[-1]['peak_memory'] / 2**30:.1f} "
            f"| {steps[0]['loss']:.4f} | {steps[0]['grad_norm']:.4f} |",
            flush=True,
        )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to the workload")
    parser.add_argument("--method", choices=METHODS, help="default: both")
    parser.add_argument("--only", nargs="+", choices=STACKS, default=list(STACKS))
    parser.add_argument("--json", type=Path, help="also write every step's figures here")
    arguments = parser.parse_args()
    experiment = load_experiment(WORKLOAD, arguments.overrides)

    import torch

    if (gpu := experiment.launch.device != "cpu") and not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    packages = ("torch", "triton", "megatron-core", "transformers", "peft", "liger-kernel")
    card = torch.cuda.get_device_name() if gpu else "CPU"
    print(card, *(f"{name} {metadata.version(name)}" for name in packages), sep=", ")
    print(
        "\n| Method | Stack | Real tokens/s | Of liger-tuned | Peak GiB | First loss | First gradient norm |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        write_samples(Path(scratch, "samples.jsonl"), experiment)
        overrides = [*arguments.overrides, f"data.files={scratch}/samples.jsonl", f"data.cache={scratch}"]
        methods = [arguments.method] if arguments.method else METHODS
        results = {method: compare(method, arguments.only, overrides) for method in methods}
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    sys.exit(any(len(each) < len(arguments.only) for each in results.values()))


if __name__ == "__main__":
    main()
