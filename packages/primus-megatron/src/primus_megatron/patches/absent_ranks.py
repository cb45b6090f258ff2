"""What `launch.only_rank` receives from the ranks that are not there.

torch's fake process group leaves these outputs as the allocator gave them, and routing on such values could
ask for any amount of memory. So this rank hears its own data back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

type Function = Callable[..., Any]


def own_part(original: Function) -> Function:
    def reduce_scatter(group: Any, output: Tensor, input: Tensor, *rest: Any) -> Any:
        # The offset stands for the others' terms. Without it a token of another rank's vocabulary stays all
        # zeros, and every norm multiplies its gradient by hundreds.
        torch.add(input.data.view(group.size(), *output.shape)[group.rank()], 0.01, out=output.data)
        return original(group, output, input, *rest)

    return reduce_scatter


def echo(original: Function) -> Function:
    def all_to_all(group: Any, output: Tensor, input: Tensor, *rest: Any) -> Any:
        # The counts were echoed too, so as many rows come back as were sent.
        output.data.copy_(input)
        return original(group, output, input, *rest)

    return all_to_all


def noise(original: Function) -> Function:
    def receive(group: Any, tensors: list[Tensor], *rest: Any) -> Any:
        for tensor in tensors:
            tensor.data.normal_()  # zeros would multiply faster than real data
        return original(group, tensors, *rest)

    return receive


def no_options(original: Function) -> Function:
    """NCCL's options, such as a stream's priority, mean nothing to the fake group, which refuses them."""
    return lambda name, settings: None


def host(original: Function) -> Function:
    """Megatron finds the device for its signal flags from the backend's name, and does not know this one."""
    return lambda local_rank=None: torch.device("cpu")
