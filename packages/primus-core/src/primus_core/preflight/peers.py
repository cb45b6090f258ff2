"""What shows only when nodes are held against each other: versions and speeds."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from primus_core.preflight.check import Check, judged
from primus_core.probes.rates import rate, rate_text
from primus_core.probes.start import Probe

# Healthy cards of one model differ by about a tenth.
_SLOW = 0.7


def choose_probes(gpu: bool, each: int, nodes: int) -> dict[str, Probe]:
    side, dtype, size = (8192, "bfloat16", 2**28) if gpu else (512, "float32", 2**22)
    probes: dict[str, Probe] = {
        "gemm": {"op": "gemm", "m": side, "n": side, "k": side, "dtype": dtype},
        "memory copy": {"op": "copy", "size": 2**30 if gpu else 2**25},
    }
    for where, members in (("in a node", each), ("over all nodes", each * nodes * (nodes > 1))):
        for kind in ("all-reduce", "all-to-all") if members > 1 else ():
            probes[f"{kind} {where}"] = {
                "op": "collective",
                "kind": kind,
                "size": size,
                "group": [members, 1],
            }
    if each * nodes > 1:
        probes["point to point"] = {
            "op": "send",
            "size": size,
            "group": [nodes, each] if nodes > 1 else [each, 1],
        }
    return probes


def check_rate(
    name: str, probe: Probe, timings: list[tuple[str, dict[str, Any]]], *, gpu: bool
) -> Iterator[Check]:
    """`timings` has each rank's node and timing. The best sample counts, since noise only slows."""
    unit = rate(probe, 1)[1]
    rates = [(node, rate(probe, min(each["seconds"]))[0]) for node, each in timings if "seconds" in each]
    if errors := {node: each["error"] for node, each in timings if "error" in each}:
        if "group" in probe:  # one broken rank fails them all, so no node can be blamed
            yield Check(
                name, "fail", next(iter(errors.values())), "Run again with NCCL_DEBUG=INFO, on fewer nodes."
            )
            return
        remedy = "Free the device, or check that this build of PyTorch fits the driver."
        yield from (Check(name, "fail", error, remedy, node) for node, error in errors.items())
    if name.endswith("all nodes"):
        yield Check(name, "pass", rate_text(min(value for _, value in rates), unit))
        return
    if not gpu:  # the ranks of a node share its cores, so only the best says what it can do
        rates = list(dict(sorted(rates)).items())
    for node in dict.fromkeys(node for node, _ in rates if node not in errors):
        own = sorted(value for each, value in rates if each == node)
        peers = [value for each, value in rates if each != node]
        if not peers and "group" not in probe:
            peers = own[1:]
        usual = statistics.median(peers) if peers else 0
        found = rate_text(own[0], unit) + (f", {own[0] / usual:.0%} of its peers' median" if usual else "")
        remedy = "Every step waits for this node. Exclude it, and check its clocks, cooling and links."
        yield replace(judged(name, found, remedy, fail=own[0] < _SLOW * usual), node=node)


def check_alike(facts: dict[str, dict[str, str]]) -> Iterator[Check]:
    """`facts` has each node's versions. Those that differ from the commonest fail."""
    names = list(dict.fromkeys(name for each in facts.values() for name in each))
    usual = {name: Counter(each.get(name) for each in facts.values()).most_common(1)[0][0] for name in names}
    for node, own in facts.items():
        odd = [name for name in names if own.get(name) != usual[name]]
        differences = ", ".join(f"{name} is {own.get(name)}, not {usual[name]}" for name in odd)
        found = differences or ", ".join(f"{name} {version}" for name, version in own.items())
        # Drivers of different ages work together.
        serious = bool(set(odd) - {"driver"})
        check = judged("versions", found, "Give every node the same ones.", fail=serious, warn=bool(odd))
        yield replace(check, node=node)
