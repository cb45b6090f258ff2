"""The host memory and time that saving and loading take.

uv run --all-packages benchmarks/checkpoints.py [--backend titan] [--ranks 2] [key=value ...]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from primus_core import load_experiment, read_events
from primus_core.checkpoint.checksums import checksums
from primus_core.checkpoint.store import complete_checkpoints
from primus_core.model.tensors import count_parameters

WORKLOAD = Path(__file__).with_name("workloads") / "checkpoints.yaml"
MIB = 2**20


def peaks(folder: Path, settings: list[str]) -> list[int]:
    """Each rank's high-water mark of resident memory, in bytes, over one `primus train`."""
    command = [sys.executable, "-m", "primus_core", "train", str(WORKLOAD), f"output={folder}", *settings]
    found: dict[int, int] = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            events = read_events(folder) if (folder / "events.jsonl").exists() else []
            for event in (each for each in events if each["kind"] == "rank_started"):
                with suppress(OSError):  # it has ended
                    status = Path(f"/proc/{event['pid']}/status").read_text()
                    if peak := re.search(r"VmHWM:\s*(\d+) kB", status):
                        found[event["rank"]] = 1024 * int(peak[1])
            time.sleep(0.05)
    if launcher.returncode:
        sys.exit(launcher.returncode)
    return [found[rank] for rank in sorted(found)]


def measure(folder: Path, settings: list[str], ranks: int) -> str:
    settings = [f"launch.processes={ranks}", *settings]
    unsaved = [*settings, "checkpoint.enabled=false"]
    training = peaks(folder / "training", unsaved)
    saving = peaks(folder / "saving", settings)
    (checkpoint,) = complete_checkpoints(folder / "saving")
    began = time.perf_counter()
    files = checksums(checkpoint.path)
    hashing = time.perf_counter() - began
    loading = peaks(folder / "loading", [*unsaved, f"checkpoint.from={checkpoint.path}", "train.steps=3"])
    last = {event["kind"]: event["time"] for event in read_events(folder / "saving")}
    share = sum((checkpoint.path / name).stat().st_size for name in files) / ranks
    above = [
        max(0, *(peak - usual for peak, usual in zip(each, training, strict=True)))
        for each in (saving, loading)
    ]
    memory = " | ".join(f"{value / MIB:,.0f}" for value in (share, max(training), *above))
    return f"| {ranks} | {memory} | {last['checkpoint'] - last['step']:.1f} | {hashing:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="megatron")
    parser.add_argument("--ranks", type=int, help="default: 2, then 4")
    arguments, settings = parser.parse_known_args()
    parameters = count_parameters(load_experiment(WORKLOAD, settings).model)
    print(f"{arguments.backend}, {parameters / 1e6:.0f}M parameters, in MiB and seconds\n")
    print("| Ranks | Share | In training | Save adds | Load adds | Save | Checksums |\n" + "|--:" * 7 + "|")
    for ranks in [arguments.ranks] if arguments.ranks else [2, 4]:
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            print(measure(Path(scratch).absolute(), [f"backend={arguments.backend}", *settings], ranks))


if __name__ == "__main__":
    main()
