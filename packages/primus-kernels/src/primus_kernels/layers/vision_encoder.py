"""The forward pass of Qwen's vision tower, on the weights of transformers' module.

That module's own waits for the GPU in every block, and attends to one image at a time. Here the layout of the
patches is worked out on the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from primus_kernels import rope
from primus_kernels.layers.host import Host
from primus_kernels.layers.micro_batch import Spans

# cuDNN would build a plan for each new size of image.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def pixel_values(patches: Tensor, levels: Tensor, frames: int) -> Tensor:
    """The processor's output, from bytes of [patches, colours, pixels] and each colour's 256 levels."""
    starts = torch.arange(0, levels.numel(), 256, dtype=torch.int32, device=levels.device)[:, None]
    values = levels.flatten().index_select(0, (patches + starts).flatten()).view(patches.shape)
    return values.repeat(1, 1, frames).flatten(1)


def encode(
    tower: Any, host: Host, pixels: Tensor, grids: NDArray[np.int64], on_device: Callable[[NDArray[Any]], Tensor]
) -> list[Tensor]:  # fmt: skip
    """The images' features, then those for DeepStack. `grids` has each image's rows and columns of patches."""
    config, sizes = tower.config, grids.prod(1)
    places = np.concatenate([_places(rows, columns, config.spatial_merge_size) for rows, columns in grids], 1)
    entries, weights = _bilinear(places, grids.repeat(sizes, 0).T, tower.num_grid_per_side)
    corners, shares = on_device(entries), on_device(weights)
    patches, table = tower.patch_embed.proj, tower.pos_embed.weight.float()
    x = functional.linear(pixels, patches.weight.flatten(1), patches.bias)
    x = x + functional.embedding_bag(corners, table, per_sample_weights=shares, mode="sum").to(x.dtype)

    # A head's first half of the frequencies follows the row, and the second the column.
    count, base = config.hidden_size // config.num_heads // 4, config.rope_parameters["rope_theta"]
    frequencies = on_device(np.tile(base ** -(np.arange(count) / count), 2).astype(np.float32))
    rotate = partial(
        rope, positions=on_device(places[[0, 0, 1]]), inv_freq=frequencies, layout="thd", sections=(0, count, count),
        impl=host.impl,
    )  # fmt: skip
    images = Spans(sizes.tolist(), on_device(np.append(0, sizes.cumsum()).astype(np.int32)), int(sizes.max()))
    taps, deepstack = getattr(tower, "deepstack_visual_indexes", []), []
    for number, block in enumerate(tower.blocks):
        q, k, v = block.attn.qkv(block.norm1(x)).unflatten(1, (3, config.num_heads, -1)).unbind(1)
        x = x + block.attn.proj(_attend(*rotate(q, k), v, images, host.deterministic).flatten(1))
        x = x + _mlp(block.mlp, block.norm2(x), config.hidden_act)
        if number in taps:
            deepstack.append(tower.deepstack_merger_list[taps.index(number)](x))
    return [tower.merger(x), *deepstack]


def _places(rows: int, columns: int, merge: int) -> NDArray[np.int64]:
    """[2, patches], in the processor's order: those of one token follow each other."""
    squares = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return squares.swapaxes(2, 3).reshape(2, -1)


def _bilinear(
    places: NDArray[np.int64], sizes: NDArray[np.int64], side: int
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The learnt square of positions is stretched over each image. Gives a patch's four entries, and their shares."""
    low, past = np.divmod(places * (side - 1) / np.maximum(sizes - 1, 1), 1)
    rows, columns = np.stack([low, np.minimum(low + 1, side - 1)], -1).astype(np.int64)
    down, across = np.stack([1 - past, past], -1).astype(np.float32)
    corners, shares = rows[:, :, None] * side + columns[:, None], down[:, :, None] * across[:, None]
    return corners.reshape(-1, 4), shares.reshape(-1, 4)


def _attend(q: Tensor, k: Tensor, v: Tensor, images: Spans, deterministic: bool) -> Tensor:
    """Within each image. All are [patches, heads, width]."""
    batched = q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    # The variable-length backward sums with atomics.
    packs = q.is_cuda and q.size(2) % 8 == 0 and not (deterministic and q.requires_grad)
    if packs and cuda.can_use_flash_attention(cuda.SDPAParams(*batched, None, 0.0, False, False)):
        packed: Any = varlen_attn(q, k, v, images.offsets, images.offsets, images.longest, images.longest)
        return packed
    with sdpa_kernel(_BACKENDS):
        apart = map(functional.scaled_dot_product_attention, *(x.split(images.sizes, 2) for x in batched))
        return torch.cat([each[0].transpose(0, 1) for each in apart])


def _mlp(mlp: Any, x: Tensor, activation: str) -> Tensor:
    first = mlp.linear_fc1
    # cuBLAS has this GELU as an epilogue, without a backward.
    fused = activation == "gelu_pytorch_tanh" and x.is_cuda and not (torch.version.hip or x.requires_grad)
    inner = (
        torch._addmm_activation(first.bias, x, first.weight.T, use_gelu=True)
        if fused
        else mlp.act_fn(first(x))
    )
    output: Tensor = mlp.linear_fc2(inner)
    return output
