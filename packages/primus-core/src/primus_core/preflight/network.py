"""Interfaces, RDMA ports and the way to the master."""

import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from primus_core.cluster.launcher import Launcher, is_loopback
from primus_core.preflight.check import Check, judged


def check_interfaces(env: Mapping[str, str]) -> Iterator[Check]:
    names = [name for _, name in socket.if_nameindex()]
    gloo, nccl = env.get("GLOO_SOCKET_IFNAME", ""), env.get("NCCL_SOCKET_IFNAME", "")
    wrong = [f"GLOO_SOCKET_IFNAME={gloo}"] if gloo and not set(gloo.split(",")) <= set(names) else []
    wrong += [f"NCCL_SOCKET_IFNAME={nccl}"] if nccl and not _selected(nccl, names) else []
    remedy = f"No interface fits {' or '.join(wrong)}. Name one of these."
    yield judged("interfaces", ", ".join(names), remedy, fail=bool(wrong))


def check_rdma(devices: Path, verbs: Path, env: Mapping[str, str], needed: bool) -> Iterator[Check]:
    ports = sorted(devices.glob("*/ports/*"))
    active = [port for port in ports if (port / "state").read_text().split()[-1] == "ACTIVE"]
    rates = sorted({(port / "rate").read_text().partition(" (")[0].strip() for port in active})
    found = (
        f"{len(active)} of {len(ports)} ports active at {', '.join(rates)}" if active else "no active port"
    )
    chosen = ",".join(each.partition(":")[0] for each in env.get("NCCL_IB_HCA", "").split(","))
    if needed and chosen and not _selected(chosen, [port.parts[-3] for port in active]):
        yield Check("rdma", "fail", found, f"NCCL_IB_HCA={env['NCCL_IB_HCA']} names no active port.")
        return
    if needed and active and not any(verbs.glob("uverbs*")):
        # /sys shows the host's cards in every container, and NCCL would fall back to TCP in silence.
        yield Check("rdma", "fail", found, f"{verbs} has no device for them. Pass it into the container.")
        return
    remedy = (
        "Nodes will talk over TCP, which is far slower. Check the links, and /dev/infiniband in a container."
    )
    yield judged("rdma", found, remedy, warn=needed and not active)


def check_route(launcher: Launcher) -> Check:
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            launcher.master, launcher.port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # looks the route up, and sends nothing
            own = probe.getsockname()[0]
    except OSError as error:
        remedy = "Set MASTER_ADDR to an address of node 0 that every node can reach."
        return Check("route", "fail", f"{launcher.master}: {error.strerror}", remedy)
    return judged(
        "route",
        f"from {own} to {launcher.master} ({address[0]})",
        "The master's name is a loopback address here. Mend /etc/hosts, or set GLOO_SOCKET_IFNAME.",
        warn=is_loopback(str(address[0])) and not is_loopback(launcher.master),
    )


def _selected(pattern: str, names: list[str]) -> list[str]:
    """NCCL's lists hold prefixes. A leading ^ excludes them, and = makes them whole names."""
    exact, words = pattern.lstrip("^").startswith("="), tuple(pattern.lstrip("^=").split(","))
    return [
        name for name in names if (name in words if exact else name.startswith(words)) != (pattern[0] == "^")
    ]
