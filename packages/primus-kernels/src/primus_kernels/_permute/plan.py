from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from primus_kernels._permute import kernel, reference
from primus_kernels._runtime.checks import INTEGERS, check_dtype, check_same_device, check_shape, check_tensor
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.library import define_op

_SLOTS = {"default": 128, "interpreter": 16}


@dataclass(frozen=True, eq=False)
class MoePlan:
    """Where each token goes, as made by `moe_plan`. The tensors are int32 and stay on the device."""

    tokens_per_expert: Tensor  # [experts], without padding or dropped tokens
    offsets: Tensor  # [experts]: the row at which each expert ends, padding included
    rows: Tensor  # [tokens, top_k]: the row of each choice, or -1
    num_rows: int
    _mask_experts: Tensor | None  # [tokens, top_k]: the expert of each choice, if they came from a mask

    def by_slot(self, op: str, probs: Tensor) -> Tensor:
        """`probs` as [tokens, top_k], from the shape that the routing had."""
        check_same_device(op, plan=self.rows, probs=probs)
        if self._mask_experts is None:
            check_tensor(op, "probs", probs, self.rows.shape)
            return probs
        check_tensor(op, "probs", probs, [self.rows.shape[0], self.offsets.shape[0]])
        return probs.gather(1, self._mask_experts.clamp(min=0))


def moe_plan(
    routing: Tensor,
    num_experts: int,
    *,
    top_k: int | None = None,
    align: int = 1,
    num_rows: int | None = None,
    impl: Impl = "auto",
) -> MoePlan:
    """Lay tokens out by expert, keeping their order within each, for `moe_permute` and `moe_unpermute`.

    Args:
        routing: integer [tokens, top_k] expert numbers, where one outside [0, num_experts) routes nowhere;
            or a boolean mask [tokens, num_experts].
        top_k: for a mask, the most experts that a token has. Of more, the lowest-numbered are kept.
        align: each expert's rows are padded with zeros to a multiple of this.
        num_rows: rows of the permuted tensor; by default enough for any routing. What does not fit is
            dropped, last expert first, and left out of `tokens_per_expert`.
    """
    op = "moe_plan"
    check_dtype(op, "routing", routing, (*INTEGERS, torch.bool))
    is_mask = routing.dtype == torch.bool
    if top_k is None and is_mask:
        raise ValueError(f"{op}: a mask needs top_k, because counting its entries would wait for the device")
    check_shape(op, "routing", routing, ["tokens", num_experts if is_mask else top_k or "top_k"])
    top_k = routing.shape[1] if top_k is None else top_k
    if min(num_experts, top_k, align) < 1:
        raise ValueError(
            f"{op}: num_experts ({num_experts}), top_k ({top_k}) and align ({align}) must be positive"
        )
    most = (routing.shape[0] * top_k + num_experts * (align - 1)) // align * align
    if num_rows is None:
        num_rows = most
    elif num_rows < 0 or num_rows % align:
        raise ValueError(f"{op}: num_rows must be a multiple of align ({align}), not {num_rows}")
    if max(most, num_rows) >= 2**30:
        raise ValueError(
            f"{op}: a plan holds fewer than 2**30 rows, and this one needs {max(most, num_rows)}"
        )

    triton = use_triton(op, impl, routing)
    if is_mask:
        routing = (_mask_to_experts if triton else reference.mask_to_experts)(
            routing, min(top_k, num_experts)
        )
    rows, kept, offsets = (_plan if triton else reference.plan)(routing, num_experts, num_rows, align)
    return MoePlan(kept, offsets, rows, num_rows, routing if is_mask else None)


def _empty_experts(mask: Tensor, top_k: int) -> Tensor:
    return mask.new_empty((mask.shape[0], top_k), dtype=torch.int32)


def _launch_mask_to_experts(mask: Tensor, top_k: int) -> Tensor:
    experts = _empty_experts(mask, top_k)
    num_tokens, num_experts = mask.shape
    block = next_power_of_2(num_experts)
    tokens = max(2048 // block, 1)
    kernel.mask_to_experts[(cdiv(num_tokens, tokens),)](
        mask.contiguous().view(torch.uint8), experts, num_tokens, num_experts, top_k, tokens, block,
        next_power_of_2(top_k), num_warps=chip_of(mask).warps(tokens * block, 16),
    )  # fmt: skip
    return experts


def _empty_plan(experts: Tensor, num_experts: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    shapes = (experts.shape, (num_experts,), (num_experts,))
    rows, kept, offsets = (experts.new_empty(shape, dtype=torch.int32) for shape in shapes)
    return rows, kept, offsets


def _launch_plan(
    experts: Tensor, num_experts: int, num_rows: int, align: int
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _empty_plan(experts, num_experts)
    experts = experts.contiguous()
    chip = chip_of(experts)
    slots = chip.select(_SLOTS)
    blocks = max(cdiv(experts.numel(), slots), 1)
    block = next_power_of_2(num_experts)
    counts = experts.new_empty((num_experts, blocks), dtype=torch.int32)
    kernel.count_slots[(blocks,)](experts, counts, experts.numel(), num_experts, slots, num_warps=1)
    kernel.place_slots[(blocks,)](
        experts, counts.cumsum(1, dtype=torch.int32), *outputs, experts.numel(), num_rows, align, num_experts,
        block, slots, num_warps=chip.warps(slots, 1),
    )  # fmt: skip
    return outputs


_mask_to_experts = define_op("moe_mask_to_experts", _launch_mask_to_experts, _empty_experts)
_plan = define_op("moe_plan", _launch_plan, _empty_plan)
