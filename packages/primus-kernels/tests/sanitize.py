"""Launch every kernel once on a GPU: `compute-sanitizer --error-exitcode 1 python sanitize.py [NAME...]`."""

import os
import runpy
import sys
from pathlib import Path

# Each tensor gets an allocation of its own, whose bounds the sanitizer then knows.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch
from torch.utils._pytree import tree_leaves

TOKENS = 131  # fills no block evenly


def main(*only):
    for path in sorted(Path(__file__).with_name("calls").glob("*.py")):
        for name, build in runpy.run_path(str(path))["CALLS"].items():
            if only and name not in only:
                continue
            function, inputs = build(torch.device("cuda"), TOKENS, True)
            attached = [y for y in tree_leaves(function(*inputs)) if torch.is_tensor(y) and y.requires_grad]
            torch.autograd.backward(attached, [torch.randn_like(y) for y in attached])
            torch.cuda.synchronize()
            print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
