"""Where a step's time goes on the GPU, from the trace of a run made with `profile.start_step`.

uv run benchmarks/step_time.py RUN/profile/trace-rank-0.json.gz
"""

import gzip
import json
import re
import sys
from collections import Counter

# The first pattern that a kernel's name matches decides.
PARTS = {
    "attention": r"sdpa|cudnn::|flash|^attention_",
    "matmuls": r"nvjet|gemm|cutlass|^Cijk|add_expert_grads|weight_grad_hopper",
    "the output layer's forward matmul, with the loss": r"_logits$|finish_rows",
    "casts to FP8": r"fp8_cast|round_rows",
    "SwiGLU": r"swiglu",
    "norms": r"rms_norm",
    "loss": r"cross_entropy",
    "AdamW": r"adamw",
    "QKV split and RoPE": r"rope",
    "routing and permuting": r"route|_tokens$|_slots$|reorder_chunks",
    "recurrences": r"recurrence|conv1d|gated_delta",
    "other kernels": r"",
}


def main(path):
    with gzip.open(path) as file:
        events = json.load(file)["traceEvents"]
    kernels = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    if not kernels:
        sys.exit(f"{path} holds no work of a GPU.")
    parts, others = Counter(), Counter()
    for kernel in kernels:
        part = next(part for part, pattern in PARTS.items() if re.search(pattern, kernel["name"]))
        parts[part] += kernel["dur"] / 1000
        if part == "other kernels":
            others[kernel["name"]] += kernel["dur"] / 1000
    span = (max(each["ts"] + each["dur"] for each in kernels) - min(each["ts"] for each in kernels)) / 1000
    parts["idle"] = span - parts.total()  # right for one stream, as on one GPU
    print("| Part | ms | Share |\n|---|--:|--:|")
    for part, time in parts.most_common():
        print(f"| {part} | {time:.0f} | {time / span:.1%} |")
    print("\nThe longest of the other kernels:")
    for name, time in others.most_common(8):
        print(f"{time:7.1f} ms  {name[:150]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
