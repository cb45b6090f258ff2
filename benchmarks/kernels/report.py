"""Shows benchmark results as text and as a chart."""

from pathlib import Path
from typing import Any

COLUMNS = {
    "forward_ms": "forward",
    "both_ms": "+ backward",
    "forward_loop_ms": "in a loop",
    "both_loop_ms": "+ backward",
    "extra_gib": "extra GiB",
}


def heading(run: dict[str, Any]) -> str:
    rates = f"copy {run['copy_rate'] / 1e12:.2f} TB/s, bf16 matmul {run['matmul_rate'] / 1e12:.0f} TFLOP/s"
    titles = "".join(f"{title:>12}" for title in [*COLUMNS.values(), "difference"])
    return f"{run['card']}: {rates}. Times are in ms.\n{'':24}{titles}"


def table(case: dict[str, Any]) -> str:
    lines = [f"{case['op']}, {case['size']}: {case['shape']}"]
    for name, result in {**case["results"], "floor": case["floor"]}.items():
        cells = "".join(f"{result[key]:12.3f}" if result.get(key) else " " * 12 for key in COLUMNS)
        if "difference" in result:
            cells += f"{result['difference']:12.0e}"
        lines.append(f"  {name:22}{result.get('error', cells)}".rstrip())
    return "\n".join(lines)


def _times(case: dict[str, Any], key: str) -> dict[str, float]:
    return {name: result[key] for name, result in case["results"].items() if key in result}


def chart(run: dict[str, Any], path: Path) -> None:
    """A panel of bars for each op that has a peer, at its target shape, with the floor as a dashed line."""
    import matplotlib

    matplotlib.use("Agg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "primus", "font.size": 9})
    from matplotlib import pyplot

    cases = [c for c in run["cases"] if c["size"] == "target" and len(_times(c, "forward_ms")) > 1]
    if not cases:
        return
    rows = (len(cases) + 2) // 3
    figure, panels = pyplot.subplots(rows, 3, figsize=(12, 0.5 + 1.3 * rows), layout="constrained")
    for panel in panels.flat[len(cases) :]:
        panel.set_visible(False)
    for case, panel in zip(cases, panels.flat, strict=False):
        key = "both_ms" if len(_times(case, "both_ms")) > 1 else "forward_ms"
        times = _times(case, key)
        colours = ["#1f6feb" if name.startswith("primus") else "#aab2bd" for name in times]
        panel.bar_label(panel.barh(list(times), list(times.values()), color=colours), fmt="%.3g", padding=3)
        if case["floor"][key]:
            panel.axvline(case["floor"][key], color="black", linestyle="--", linewidth=0.8)
        title = case["op"] + ("" if key == "both_ms" else " (no backward)")
        panel.set_title(title, loc="left", fontsize=9, fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.2)
        panel.locator_params(axis="x", nbins=4)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Forward + backward in ms on one {run['card']}. The dashed line is the floor")
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
