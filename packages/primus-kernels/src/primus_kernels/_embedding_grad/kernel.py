"""total[id] += Σ dy[t], over the tokens t that have this id.

The ids come sorted, and the program at the start of a run sums all of it, so there are no atomics.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def embedding_grad(
    total_ptr, dy_ptr, ids_ptr, order_ptr, dy_stride, tokens, vocabulary,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    start, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(ids_ptr + start).to(tl.int64)
    if (row == tl.load(ids_ptr + start - 1, start > 0, other=-1)) | (row < 0) | (row >= vocabulary):
        return
    place = total_ptr + row * WIDTH + columns
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    while tl.load(ids_ptr + start, start < tokens, other=-1) == row:
        span = start + tl.arange(0, ROWS)
        same = tl.load(ids_ptr + span, span < tokens, other=-1) == row
        source = dy_ptr + tl.load(order_ptr + span, same, other=0)[:, None] * dy_stride + columns[None, :]
        sums += tl.load(source, same[:, None] & (columns < WIDTH)[None, :], other=0.0).to(tl.float32)
        start += ROWS
    tl.store(place, tl.load(place, columns < WIDTH) + tl.sum(sums, 0), columns < WIDTH)
