from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from primus_kernels._nf4 import kernel, reference
from primus_kernels._runtime.checks import check_dtype, check_rows, check_same_device, check_tensor
from primus_kernels._runtime.chips import cdiv, chip_of
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.library import define_op

BLOCK = 64
_SIZES = (2, 4, 8, 16, 32, BLOCK)
_BLOCKS_AT_ONCE = 2**17  # bounds the fp32 and int32 temporaries at 64 MiB
# Elements in a program, and in each thread.
_SETTINGS = {"default": (4096, 32)}


@torch.no_grad()
def nf4_quantize(weight: Tensor, *, scale_every: int = BLOCK) -> tuple[Tensor, Tensor]:
    """Return the uint8 codes [..., width / 2] and the scales [..., width / scale_every] of `weight` [..., width].

    As in bitsandbytes, each block of 64 consecutive values is divided by its largest magnitude and rounded to
    the nearest of 16 levels. A scale is one of the weight's own magnitudes, so it is exact in the weight's dtype.
    A `scale_every` below 64 only repeats the scales, for rows that are cut or end inside a block.
    """
    check_rows("nf4_quantize", "weight", weight)
    check_dtype("nf4_quantize", "weight", weight)
    if scale_every not in _SIZES or weight.shape[-1] % scale_every:
        raise ValueError(
            f"nf4_quantize: scale_every must be one of {_SIZES} and divide the weight's width of "
            f"{weight.shape[-1]}, not {scale_every}"
        )
    count, (*rows, width) = weight.numel(), weight.shape
    blocks = (pad(weight.flatten(), (0, -count % BLOCK)) if count % BLOCK else weight).reshape(-1, BLOCK)
    parts = zip(*map(reference.quantize_blocks, torch.split(blocks, _BLOCKS_AT_ONCE)), strict=True)
    packed, scales = (torch.cat(each).flatten() for each in parts)
    scales = scales.repeat_interleave(BLOCK // scale_every)[: count // scale_every]
    return packed[: count // 2].view(*rows, width // 2), scales.view(*rows, width // scale_every)


def nf4_dequantize(packed: Tensor, scales: Tensor, *, impl: Impl = "auto") -> Tensor:
    """Return the weight that `nf4_quantize`'s results stand for, in the dtype of `scales`. It has no gradient."""
    return dequantizer(packed, scales, impl)()


def dequantizer(packed: Tensor, scales: Tensor, impl: Impl) -> Callable[[], Tensor]:
    """For a weight that every pass needs again. The checks take as long as the launch, and run only here."""
    _check(packed, scales)
    run = _dequantize if use_triton("nf4_dequantize", impl, packed) else reference.dequantize
    # With gradients on, an op that has no backward goes through PyTorch's dispatcher, and is checked again.
    return partial(torch.no_grad()(run), packed, scales.detach())


def _check(packed: Tensor, scales: Tensor) -> None:
    op = "nf4_dequantize"
    check_rows(op, "packed", packed)
    check_tensor(op, "packed", packed, packed.shape, (torch.uint8,), contiguous=True)
    check_tensor(op, "scales", scales, [*packed.shape[:-1], "blocks"], contiguous=True)
    check_same_device(op, packed=packed, scales=scales)
    if 2 * packed.shape[-1] not in [size * scales.shape[-1] for size in _SIZES]:
        raise ValueError(
            f"{op}: a scale must cover one of {_SIZES} values, and a row has {scales.shape[-1]} scales for "
            f"{2 * packed.shape[-1]} values"
        )


def _output(packed: Tensor, scales: Tensor) -> Tensor:
    return scales.new_empty(*packed.shape[:-1], 2 * packed.shape[-1])


def _launch(packed: Tensor, scales: Tensor) -> Tensor:
    chip, out = chip_of(packed), _output(packed, scales)
    (tile, per_thread), block = chip.select(_SETTINGS), out.shape[-1] // scales.shape[-1]
    kernel.nf4_dequantize[(cdiv(out.numel(), tile),)](
        packed, scales, reference.levels_on(packed.device), out, scales.numel(), block, tile // block,
        num_warps=chip.warps(tile, per_thread),
    )  # fmt: skip
    return out


_dequantize = define_op("nf4_dequantize", _launch, _output, check=_check)
