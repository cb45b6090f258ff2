"""Input checks. Each error names the op, the argument, what was expected and what came."""

from collections.abc import Sequence

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)
FP32 = (torch.float32,)


def check_dtype(op: str, name: str, tensor: torch.Tensor, allowed: Sequence[torch.dtype] = FLOATS) -> None:
    if tensor.dtype not in allowed:
        expected = " or ".join(str(dtype) for dtype in allowed)
        raise TypeError(f"{op}: {name} must have dtype {expected}, not {tensor.dtype}")


def check_shape(op: str, name: str, tensor: torch.Tensor, expected: Sequence[int | str]) -> None:
    """A string in `expected` names a dimension that may have any size."""
    shape = tensor.shape
    if len(shape) == len(expected):
        for axis, wanted in enumerate(expected):
            if not isinstance(wanted, str) and shape[axis] != wanted:
                break
        else:
            return
    shown = ", ".join(str(size) for size in expected)
    raise ValueError(f"{op}: {name} must have shape [{shown}], not {list(shape)}")


def check_tensor(
    op: str,
    name: str,
    tensor: torch.Tensor | None,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype] = FLOATS,
    *,
    contiguous: bool = False,
) -> None:
    """None stands for an optional argument that was left out."""
    if tensor is not None:
        check_dtype(op, name, tensor, dtypes)
        check_shape(op, name, tensor, shape)
        if contiguous and not tensor.is_contiguous():
            raise ValueError(f"{op}: {name} must be contiguous, but has strides {tensor.stride()}")


def check_rows(op: str, name: str, tensor: torch.Tensor) -> None:
    """For ops that work along the last dimension and take any leading ones."""
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{op}: {name} needs a last dimension that is not empty, not {list(tensor.shape)}")


def check_same_device(op: str, **tensors: torch.Tensor | None) -> None:
    first_name, device = "", None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if device is None:
            first_name, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{op}: {name} is on {tensor.device}, but {first_name} is on {device}")
