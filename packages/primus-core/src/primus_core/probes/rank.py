"""One probe process: `python -m primus_core.probes.rank FOLDER RANK`."""

import json
import os
import socket
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from primus_core.probes import ops

_COLLECTIVE_TIMEOUT = timedelta(seconds=120)


def main(scratch: Path, rank: int) -> None:
    job = json.loads((scratch / "job.json").read_text())
    store, local_rank = _rendezvous(job, scratch, rank), rank % job["each"]
    device = torch.device("cuda", local_rank) if job["device"] == "cuda" else torch.device("cpu")
    timings = []
    for probe in job["probes"]:
        name = probe.pop("op")
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            if "group" in probe and not dist.is_initialized():
                backend = "nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, None, _COLLECTIVE_TIMEOUT, job["world"], rank, store)
            timings.append({"seconds": getattr(ops, name)(device, **probe)})
        except RuntimeError as error:
            timings.append({"error": str(error).strip().partition("\n")[0]})
    # Through the store, so that a node whose collectives are broken is still heard.
    store.set(f"result {rank}", json.dumps({"note": job["note"], "timings": timings}))
    if local_rank == 0:
        results = [json.loads(store.get(f"result {other}")) for other in range(job["world"])]
        (scratch / "results.json").write_text(json.dumps(results))
    store.set(f"done {rank}", "")
    if rank == 0:  # it holds the store
        store.wait([f"done {other}" for other in range(job["world"])])


def _rendezvous(job: dict[str, Any], scratch: Path, rank: int) -> Any:
    if job["master"] is None:
        return dist.FileStore(str(scratch / "store"))  # type: ignore[attr-defined]
    # Left to itself, the store listens on every interface.
    listener = socket.create_server((job["master"], job["port"])) if rank == 0 and job["loopback"] else None
    return dist.TCPStore(  # type: ignore[attr-defined]
        *(job["master"], job["port"], job["world"], rank == 0, timedelta(seconds=job["timeout"])),
        master_listen_fd=listener.detach() if listener else None,
    )


if __name__ == "__main__":
    status = 0
    try:
        main(Path(sys.argv[1]), int(sys.argv[2]))
    except Exception as error:  # noqa: BLE001  (the last line becomes the cause)
        traceback.print_exc()
        print(
            f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}", file=sys.stderr, flush=True
        )
        status = 1
    os._exit(status)  # an orderly exit would wait on a broken communicator
