"""w = levels[code] · scale, in fp32. A byte holds two codes, the earlier in its upper half."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["blocks"])
def nf4_dequantize(
    packed_ptr, scales_ptr, levels_ptr, out_ptr, blocks, BLOCK: tl.constexpr, ROWS: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = rows < blocks
    pairs = tl.load(packed_ptr + rows * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], inside, other=0)
    pairs = pairs.to(tl.int32)
    scales = tl.load(scales_ptr + rows, inside).to(tl.float32)
    values = tl.load(levels_ptr + tl.interleave(pairs >> 4, pairs & 15)) * scales
    tl.store(out_ptr + rows * BLOCK + tl.arange(0, BLOCK)[None, :], values, inside)
