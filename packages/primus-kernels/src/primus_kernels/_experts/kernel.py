"""A grouped matrix product leaves the rows after its last group unwritten. This sets them to zero."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def clear_unused_rows(
    y_ptr, offsets_ptr, num_rows, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    first = tl.maximum(tl.load(offsets_ptr + EXPERTS - 1), 0)
    for row in range(first + tl.program_id(0), num_rows, tl.num_programs(0)):
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(y_ptr + tl.cast(row, tl.int64) * WIDTH + columns, 0.0, mask=columns < WIDTH)
