"""From a probe's time to its rate."""

import math

from primus_core.probes.start import Probe


def rate(probe: Probe, seconds: float) -> tuple[float, str]:
    """Collectives get bus bandwidth, which can be held against a link's whatever the group's size."""
    match probe["op"]:
        case "gemm":
            return 2 * probe["m"] * probe["n"] * probe["k"] / seconds / 1e12, "TFLOP/s"
        case "attention":
            # Two matmuls, of which a causal mask needs half. The backward pass has four more.
            forward = 2 * math.prod(probe["shape"]) * probe["shape"][2]
            return forward * (3 if probe["backward"] else 1) / seconds / 1e12, "TFLOP/s"
        case "copy":
            moved = 2.0  # read and written
        case "collective":
            members = probe["group"][0]
            moved = (members - 1) / members * (2 if probe["kind"] == "all-reduce" else 1)
        case _:
            moved = 1.0
    return moved * probe["size"] / seconds / 1e9, "GB/s"


def rate_text(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
