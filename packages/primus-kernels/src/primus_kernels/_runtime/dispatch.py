"""Picks between an op's Triton kernel and its PyTorch reference, and remembers each pick."""

import os
import shutil
import sysconfig
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import triton

Impl = Literal["auto", "triton", "reference"]

# Triton chooses to compile or interpret when a kernel is defined, so only the value at import counts.
INTERPRETED: bool = triton.knobs.runtime.interpret


@dataclass(frozen=True)
class Choice:
    """The implementation that an op ran with: `impl` is "triton" or "reference"."""

    op: str
    impl: str
    reason: str


_picks: dict[tuple[str, str, str], Choice] = {}


def choices() -> list[Choice]:
    """Return each distinct pick that the ops have made in this process, oldest first."""
    return list(dict.fromkeys(_picks.values()))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_triton(op: str, impl: str, device_type: str) -> bool:
    key = (op, impl, device_type)
    if key not in _picks:
        _picks[key] = _pick(op, impl, device_type)
    return _picks[key].impl == "triton"


def use_triton(op: str, impl: Impl, tensor: torch.Tensor) -> bool:
    """Say whether `op` runs its kernel on the device of `tensor`. Raises rather than fall back."""
    picked: bool = _is_triton(op, impl, "cuda" if tensor.is_cuda else tensor.device.type)
    return picked


def warn_of_wrong_matmuls(operand: torch.Tensor) -> None:
    """For a kernel that calls `tl.dot`. Not an error, since such a run still shows shapes and memory."""
    if INTERPRETED and operand.dtype == torch.bfloat16:
        warnings.warn(
            "Triton's interpreter cannot multiply bf16 matrices, so this result is wrong. Use fp16, fp32 or "
            "impl='reference'.",
            RuntimeWarning,
            stacklevel=2,
        )


def _pick(op: str, impl: str, device_type: str) -> Choice:
    if impl not in ("auto", "triton", "reference"):
        raise ValueError(f"{op}: impl must be 'auto', 'triton' or 'reference', not {impl!r}")
    if impl == "reference":
        return Choice(op, "reference", "asked for with impl='reference'")
    if device_type == "cuda":  # ROCm builds of PyTorch use this name too
        if INTERPRETED:
            return Choice(op, "triton", "TRITON_INTERPRET=1 is set, so the kernel is interpreted, slowly")
        _check_toolchain(op)
        reason = "the input is on a GPU" if impl == "auto" else "asked for with impl='triton'"
        return Choice(op, "triton", reason)
    if impl == "auto":
        return Choice(op, "reference", f"the input is on device {device_type!r}, and Triton needs a GPU")
    if device_type == "cpu" and INTERPRETED:
        return Choice(op, "triton", "asked for with impl='triton', under Triton's interpreter")
    raise RuntimeError(
        f"{op}: impl='triton' needs tensors on a GPU, but the input is on device {device_type!r}. Use "
        "impl='reference', or set TRITON_INTERPRET=1 before Python starts to interpret the kernel on a CPU."
    )


def _check_toolchain(op: str) -> None:
    """Triton builds a small C launcher for each kernel, and its own error does not say what is missing."""
    if triton.knobs.build.impl is not None:
        return
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(name) for name in compilers):
        raise RuntimeError(
            f"{op}: Triton needs a C compiler at run time and found none (looked for {', '.join(compilers)})."
            " Install one (`apt install gcc`), name it in CC, or pass impl='reference'."
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's own scheme
    header = Path(sysconfig.get_paths(scheme=scheme)["include"]) / "Python.h"
    extra = [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.getenv(name, "").split(":")]
    if not header.exists() and not any(Path(folder, "Python.h").exists() for folder in extra if folder):
        raise RuntimeError(
            f"{op}: Triton needs Python's headers at run time, and {header} is missing. "
            "Install them (`apt install python3-dev`), or pass impl='reference'."
        )
