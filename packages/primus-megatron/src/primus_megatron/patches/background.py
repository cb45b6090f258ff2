"""`async_save` on a thread of our own, where Megatron's needs nvidia-resiliency-ext."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor

from primus_core.pytorch import gather_checksums

type Function = Callable[..., Any]

_writing: list[Future[Any]] = []
taken: dict[Path, dict[str, str]] = {}
"""The checksums of each checkpoint that the thread has written."""


@cache
def _writer() -> tuple[ThreadPoolExecutor, Any]:
    # The writer's collectives run beside those of training, so they need a group of their own.
    return ThreadPoolExecutor(1), torch.distributed.new_group(backend="gloo")


def from_host_copies(original: Function) -> Function:
    def convert(state: dict[str, list[Any]], is_loading: bool = False, **options: Any) -> Any:
        if not is_loading:
            written(wait=True)  # so that the host holds one copy at a time
            state = {key: list(map(_on_host, shards)) for key, shards in state.items()}
        return original(state, is_loading, **options)

    return convert


def _on_host(shard: Any) -> Any:
    return (
        replace(shard, data=shard.data.detach().to("cpu", copy=True))
        if isinstance(shard, ShardedTensor)
        else shard
    )


def in_background(original: Function) -> Function:
    def save(state: dict[str, Any], **options: Any) -> None:
        thread, group = _writer()
        _writing.append(thread.submit(write, state, group, options))

    def write(state: dict[str, Any], group: Any, options: dict[str, Any]) -> None:
        original(state, process_group=group, **options)
        path = Path(options["storage_writer"].path)
        taken[path] = gather_checksums(path, group)

    return save


def written(*, wait: bool) -> bool:
    """Whether every rank's files and the metadata are on disk. Raises what the writer raised."""
    while _writing and (wait or _writing[0].done()):
        _writing.pop(0).result()
    return not _writing
