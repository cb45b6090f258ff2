"""What PyTorch's grouped GEMM leaves undone."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def clear_unused_rows(
    y_ptr, offsets_ptr, num_rows, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Set the rows after the last group, which the matmul does not write, to zero."""
    first = tl.maximum(tl.load(offsets_ptr + EXPERTS - 1), 0)
    for row in range(first + tl.program_id(0), num_rows, tl.num_programs(0)):
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(y_ptr + tl.cast(row, tl.int64) * WIDTH + columns, 0.0, mask=columns < WIDTH)


@triton.jit(do_not_specialize=["num_rows"])
def add_expert_grads(
    total_ptr, dy_ptr, x_ptr, offsets_ptr, num_rows,
    OUT: tl.constexpr, IN: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """total[e] += dy' x over the rows of expert e. A program holds one tile of it in fp32."""
    down: tl.constexpr = (OUT + TILE - 1) // TILE
    across: tl.constexpr = (IN + TILE - 1) // TILE
    expert, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first = tl.maximum(tl.load(offsets_ptr + expert - 1, expert > 0, other=0), 0)
    end = tl.minimum(tl.load(offsets_ptr + expert), num_rows)
    if first >= end:
        return
    outputs = tile // across * TILE + tl.arange(0, TILE)
    inputs = tile % across * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(first, end, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        dy = tl.load(
            dy_ptr + rows * OUT + outputs[None, :], (rows < end) & (outputs < OUT)[None, :], other=0.0
        )
        x = tl.load(x_ptr + rows * IN + inputs[None, :], (rows < end) & (inputs < IN)[None, :], other=0.0)
        total = tl.dot(tl.trans(dy), x, total, input_precision="ieee")
    place = total_ptr + expert.to(tl.int64) * (OUT * IN) + outputs[:, None] * IN + inputs[None, :]
    mask = (outputs < OUT)[:, None] & (inputs < IN)[None, :]
    # Each element has one writer. An atomic adds in the cache, and needs no registers for the old values.
    tl.atomic_add(place, total, mask, sem="relaxed")
