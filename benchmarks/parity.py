"""One file on the three engines: their loss curves in one picture. Needs no GPU.

uv run --all-packages --group bench benchmarks/parity.py docs/parity.svg
"""

import sys
import tempfile
from pathlib import Path

from matplotlib import pyplot
from runs import WORKLOADS, train

STYLES = {
    "megatron": {"linewidth": 6, "color": "#b6d4fe"},
    "titan": {"linewidth": 2.5, "color": "#e16f24"},
    "maxtext": {"linewidth": 1.2, "color": "#1f2328", "linestyle": "--"},
}


def main(path):
    with tempfile.TemporaryDirectory() as scratch:
        runs = {
            name: train(WORKLOADS / "parity.yaml", Path(scratch, name), f"backend={name}") for name in STYLES
        }
    curves = {name: [step["loss"] for step in events["step"]] for name, events in runs.items()}
    apart = max(max(losses) - min(losses) for losses in zip(*curves.values(), strict=True))
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "primus"}
    figure, axes = pyplot.subplots(figsize=(7, 2.8), layout="constrained")
    for name, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, label=name, **STYLES[name])
    axes.set(title=f"tiny, fp32, on a CPU: at most {apart:.0e} apart", xlabel="step", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"The curves are at most {apart:.1e} apart.")


if __name__ == "__main__":
    main(*sys.argv[1:])
