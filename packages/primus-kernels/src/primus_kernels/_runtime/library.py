"""Registers kernel launchers as `torch.library` ops, which compile and capture as opaque calls."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("primus_kernels", "FRAGMENT")  # type: ignore[no-untyped-call]
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, tuple})


def define_op(  # noqa: UP047 (this package also runs on Python 3.10)
    name: str,
    launcher: F,
    fake: Callable[..., Any] = lambda x, *_: x.new_empty(x.shape),
    *,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    saves: slice = slice(0),
    mutates: Sequence[str] = (),
    check: Callable[..., None] | None = None,
) -> F:
    """Define `torch.ops.primus_kernels.<name>` from an annotated launcher, and return a function to call it.

    The launcher's first argument is a tensor, all are given by position, and its outputs are new tensors.
    `fake`, `backward` and `setup_context` are as for `torch.library.custom_op`. By default the output is shaped
    as the first argument, and the context has the arguments in `saves`, with the later ones as `ctx.options`.
    `check` takes the launcher's arguments and guards callers of `torch.ops`, who skip the public function.

    PyTorch's dispatcher costs a Python op more time than its launch does, so the function goes round it
    when nothing is tracing or intercepting the call. Both ways run the same launcher and backward.
    """
    written = [list(inspect.signature(launcher).parameters).index(argument) for argument in mutates]

    def launch(*args: Any) -> Any:
        if written:  # so that autograd notices when a tensor it saved is overwritten
            torch.autograd.graph.increment_version([args[i] for i in written if args[i] is not None])
        first = args[0]
        # Triton launches on the current device, wherever the tensors are. A tensor there means CUDA is set up.
        if first.is_cuda and first.get_device() != torch._C._cuda_getDevice():
            with torch.cuda.device(first.device):
                return launcher(*args)
        return launcher(*args)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[saves])
        ctx.options = inputs[saves.stop :]

    def check_and_launch(*args: Any) -> Any:
        if check is not None:
            check(*args)
        return launch(*args)

    schema = torch.library.infer_schema(launcher, mutates_args=mutates, op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, check_and_launch, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    op = getattr(torch.ops.primus_kernels, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    with_autograd = op
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=setup_context or save, lib=_LIBRARY)
        with_autograd = _autograd_function(name, launch, setup_context or save, backward)

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or _is_intercepted(args):
            return op(*args)
        return with_autograd(*args) if torch.is_grad_enabled() else launch(*args)

    return cast(F, call)


def _is_intercepted(args: tuple[Any, ...]) -> bool:
    """By a dispatch mode (fake tensors, selective checkpointing) or by a tensor subclass."""
    if is_in_torch_dispatch_mode():
        return True
    if _PLAIN.issuperset(map(type, args)):
        return False
    return any(type(x) not in _PLAIN for x in args if isinstance(x, torch.Tensor))


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python wrapper that only `torch.compile` and `torch.func` need."""
    bare = cast(Any, super(torch.autograd.Function, function)).apply

    def apply(*args: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return function.apply(*args)  # type: ignore[no-untyped-call]
        return bare(*args)

    return apply


def _autograd_function(
    name: str, launch: Callable[..., Any], setup_context: Callable[..., None], backward: Callable[..., Any]
) -> Any:
    def forward(ctx: Any, *args: Any) -> Any:
        output = launch(*args)
        setup_context(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return quick_apply(type(name, (torch.autograd.Function,), methods))
