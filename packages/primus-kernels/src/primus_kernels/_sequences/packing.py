"""Checks and reads `cu_seqlens`, the offsets at which packed sequences start, without waiting for the GPU."""

import torch

from primus_kernels._runtime.checks import INTEGERS, check_dtype
from primus_kernels._runtime.chips import cdiv, chip_of
from primus_kernels._sequences import kernel


def check_packing(op: str, cu_seqlens: torch.Tensor | None, batch: int) -> None:
    if cu_seqlens is None:
        return
    check_dtype(op, "cu_seqlens", cu_seqlens, INTEGERS)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"{op}: cu_seqlens must have shape [sequences + 1], not {list(cu_seqlens.shape)}")
    if batch != 1:
        raise ValueError(f"{op}: packed sequences must lie in one batch row, not {batch}")


def _assert_valid(cu_seqlens: torch.Tensor, length: int) -> None:
    valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == length) & (cu_seqlens.diff() >= 0).all()
    torch._assert_async(valid, "cu_seqlens must start at 0, never decrease and end at the number of tokens")


def guard_boundaries(cu_seqlens: torch.Tensor | None, length: int, max_seqlen: int | None = None) -> None:
    """Stop before a kernel follows bad offsets out of its tensors. A GPU does so by an assertion."""
    if cu_seqlens is None:
        return
    longest = min(max_seqlen or length, length)
    if chip_of(cu_seqlens).vendor != "interpreter":
        sequences, block = cu_seqlens.shape[0] - 1, 256
        kernel.check_boundaries[(cdiv(sequences, block),)](
            cu_seqlens, sequences, length, longest, BLOCK=block
        )
    else:
        _assert_valid(cu_seqlens, length)
        torch._assert_async((cu_seqlens.diff() <= longest).all(), "a sequence is longer than max_seqlen")


def sequence_ids(cu_seqlens: torch.Tensor | None, length: int, device: torch.device) -> torch.Tensor:
    """Number each token of a row by its sequence, for the references."""
    if cu_seqlens is None:
        return torch.zeros(length, dtype=torch.int64, device=device)
    _assert_valid(cu_seqlens, length)
    return torch.bucketize(torch.arange(length, device=device), cu_seqlens.long(), right=True)


def count_sequences(cu_seqlens: torch.Tensor | None, batch: int) -> int:
    return batch if cu_seqlens is None else cu_seqlens.shape[0] - 1


def count_slots(cu_seqlens: torch.Tensor | None, batch: int, length: int, chunk: int) -> int:
    """How many chunks the kernels make room for: see `kernel.locate_chunk`."""
    if cu_seqlens is None:
        return batch * ((length + chunk - 1) // chunk)
    return length // chunk + cu_seqlens.shape[0] - 1
