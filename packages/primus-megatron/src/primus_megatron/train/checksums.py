"""Each rank checksums the files that it wrote, while they are still in its node's page cache."""

from pathlib import Path
from typing import Any

import torch.distributed as dist

from primus_core.training import checksums


def gather_checksums(path: Path, group: Any = None) -> dict[str, str]:
    shares: list[Any] = [{}] * dist.get_world_size()
    dist.all_gather_object(shares, checksums(path, f"__{dist.get_rank()}_*"), group)
    return {name: checksum for share in shares for name, checksum in share.items()}
