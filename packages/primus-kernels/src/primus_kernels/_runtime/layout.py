"""Views that let a kernel take any strides while copying only when it must."""

import torch


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten to [rows, width] with adjacent columns. The row stride may be anything."""
    rows = tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def row_stride(rows: torch.Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0)


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()
