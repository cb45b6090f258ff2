"""Time every kernel beside its peers and its floor: `python benchmarks/kernels/run.py --out results`."""

import argparse
import importlib
import json
import os
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

# Each worker is already one of many, and looking for a GPU must not start CUDA before they fork.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import report
import timing
import torch

PACKAGES = ["torch", "triton", "liger-kernel", "fla-core", "megatron-core", "transformer-engine"]


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def main() -> int:
    available = sorted(path.stem for path in (Path(__file__).parent / "ops").glob("[!_]*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=available, default=available)
    sizes = ["target", "small", "awkward"]
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    parser.add_argument("--jobs", type=int, default=8, help="cases that compile side by side")
    parser.add_argument("--out", type=Path, help="a folder for kernels.json and kernels.svg")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    modules = [importlib.import_module(f"ops.{name}") for name in args.ops]
    found = [case for module in modules for case in module.cases()]
    cases = [case for size in args.sizes for case in found if case.size == size]
    versions = {package: installed(package) for package in PACKAGES}
    run = {"schema": 1, **timing.measure_ceilings(), "versions": versions, "cases": []}
    print(report.heading(run), flush=True)
    for case, results in timing.measure(cases, args.jobs):
        forward, backward = (
            1e3 * max(moved / run["copy_rate"], flops / run["matmul_rate"])
            for moved, flops in zip(case.bytes, case.flops, strict=True)
        )
        floor = {"forward_ms": forward, "both_ms": forward + backward}
        run["cases"].append(
            {"op": case.op, "size": case.size, "shape": case.shape, "floor": floor, "results": results}
        )
        print(report.table(run["cases"][-1]), flush=True)
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
            (args.out / "kernels.json").write_text(json.dumps(run, indent=1) + "\n")
    if args.out:
        report.chart(run, args.out / "kernels.svg")
    return any("error" in case["results"][timing.OURS] for case in run["cases"])


if __name__ == "__main__":
    sys.exit(main())
