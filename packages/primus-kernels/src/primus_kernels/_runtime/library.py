"""Registers kernel launchers as `torch.library` ops, which compile and capture as opaque calls."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("primus_kernels", "FRAGMENT")  # type: ignore[no-untyped-call]


def define_op(  # noqa: UP047 (this package also runs on Python 3.10)
    name: str,
    launcher: F,
    fake: Callable[..., Any],
    *,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    mutates: Sequence[str] = (),
) -> F:
    """Define `torch.ops.primus_kernels.<name>` from an annotated launcher whose first argument is a tensor.

    `fake`, `backward` and `setup_context` are as for `torch.library.custom_op`, which does the same job with
    several more Python frames on every call. Outputs must be new tensors.
    """

    written = [list(inspect.signature(launcher).parameters).index(argument) for argument in mutates]

    def launch(*args: Any, **kwargs: Any) -> Any:
        if written:  # so that autograd notices when a tensor it saved is overwritten
            torch.autograd.graph.increment_version(args[i] for i in written if args[i] is not None)
        first = args[0]
        # Triton launches on the current device, wherever the tensors are.
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device(first.device):
                return launcher(*args, **kwargs)
        return launcher(*args, **kwargs)

    schema = torch.library.infer_schema(launcher, mutates_args=mutates, op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, launch, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    op = getattr(torch.ops.primus_kernels, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)
    return cast(F, op)
