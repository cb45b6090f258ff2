"""The order in which torch's FSDP gathers the layers."""

from typing import Any


def prefetch_layers(layers: list[list[Any]]) -> None:
    """Have FSDP gather a layer ahead in both directions. Each layer is its units, the outermost first.

    By itself it counts on the host running ahead, which waiting for the experts' counts prevents, and it takes a
    recomputed forward pass for the next in order.
    """
    for number, (outer, *inner) in enumerate(layers):
        outer.set_modules_to_forward_prefetch([*inner, *(layers[number + 1 :] or [[]])[0]])
        outer.set_modules_to_backward_prefetch(layers[max(number - 1, 0)])
        for unit in inner:
            unit.set_modules_to_backward_prefetch([unit])  # with an empty list, FSDP would choose
