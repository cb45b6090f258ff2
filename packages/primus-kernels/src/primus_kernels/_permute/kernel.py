"""A slot is one of a token's top-k choices. The plan gives each slot a row of the permuted tensor, or -1:

    row = start of its expert + slots of that expert in earlier blocks + those before it in its own block

Both ways of moving data give a program one token. It then reads or writes that token once and each of its
rows once, and sums them in a fixed order.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_tokens"])
def mask_to_experts(
    mask_ptr, experts_ptr, num_tokens, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts = tl.arange(0, BLOCK)[None, :]
    live = tokens < num_tokens
    chosen = tl.load(mask_ptr + tokens * EXPERTS + experts, mask=live & (experts < EXPERTS), other=0) != 0
    slot = tl.cumsum(chosen.to(tl.int32), axis=1) - 1
    tl.store(experts_ptr + tokens * TOP_K + slot, experts, mask=chosen & (slot < TOP_K))
    slots = tl.arange(0, SLOTS)[None, :]
    unused = (slots > tl.max(slot, axis=1, keep_dims=True)) & (slots < TOP_K)
    tl.store(experts_ptr + tokens * TOP_K + slots, -1, mask=live & unused)


@triton.jit
def _load_block(experts_ptr, num_slots, EXPERTS: tl.constexpr, SLOTS: tl.constexpr):
    slots = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    expert = tl.load(experts_ptr + slots, mask=slots < num_slots, other=-1)
    return slots, tl.where((expert >= 0) & (expert < EXPERTS), expert, -1).to(tl.int32)


@triton.jit(do_not_specialize=["num_slots"])
def count_slots(experts_ptr, counts_ptr, num_slots, EXPERTS: tl.constexpr, SLOTS: tl.constexpr):
    """Fill this block's column of `counts`, which is [experts, blocks]."""
    _, expert = _load_block(experts_ptr, num_slots, EXPERTS, SLOTS)
    for first in range(0, EXPERTS, 32):
        some = first + tl.arange(0, 32)
        count = tl.sum((some[:, None] == expert[None, :]).to(tl.int32), axis=1)
        places = some.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
        tl.store(counts_ptr + places, count, mask=some < EXPERTS)


@triton.jit(do_not_specialize=["num_slots", "num_rows"])
def place_slots(
    experts_ptr, running_ptr, rows_ptr, kept_ptr, offsets_ptr, num_slots, num_rows,
    ALIGN: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """`running` is `counts` summed along the blocks."""
    block, blocks = tl.program_id(0), tl.num_programs(0).to(tl.int64)
    every = tl.arange(0, BLOCK)
    totals = tl.load(running_ptr + (every + 1) * blocks - 1, mask=every < EXPERTS, other=0)
    padded = tl.cdiv(totals, ALIGN) * ALIGN
    ends = tl.cumsum(padded, axis=0)
    starts = ends - padded
    if block == 0:
        tl.store(offsets_ptr + every, tl.minimum(ends, num_rows), mask=every < EXPERTS)
        tl.store(kept_ptr + every, tl.minimum(totals, tl.maximum(num_rows - starts, 0)), mask=every < EXPERTS)

    slots, expert = _load_block(experts_ptr, num_slots, EXPERTS, SLOTS)
    earlier = tl.load(running_ptr + expert * blocks + block - 1, mask=(expert >= 0) & (block > 0), other=0)
    index = tl.arange(0, SLOTS)
    before = (expert[:, None] == expert[None, :]) & (index[:, None] < index[None, :])
    row = tl.gather(starts, tl.maximum(expert, 0), 0) + earlier + tl.sum(before.to(tl.int32), axis=0)
    tl.store(rows_ptr + slots, tl.where((expert >= 0) & (row < num_rows), row, -1), mask=slots < num_slots)


@triton.jit
def _load_rows(rows_ptr, token, num_rows, TOP_K: tl.constexpr, SLOTS: tl.constexpr):
    """As vectors: loaded as columns, each value would be fetched again for every element beside it."""
    slots = tl.arange(0, SLOTS)
    rows = tl.load(rows_ptr + token * TOP_K + slots, mask=slots < TOP_K, other=-1)
    return token * TOP_K + slots, slots < TOP_K, rows.to(tl.int64)[:, None], (rows >= 0) & (rows < num_rows)


@triton.jit
def _clear_rows(output_ptr, first, end, step, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    for row in range(first, end, step):
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(output_ptr + tl.cast(row, tl.int64) * WIDTH + columns, 0.0, mask=columns < WIDTH)


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def scatter_tokens(
    x_ptr, output_ptr, rows_ptr, kept_ptr, offsets_ptr, probs_ptr, y_ptr, dprobs_ptr, x_stride, y_stride,
    num_tokens, num_rows, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """output[row] = prob · x[token] and dprob = x[token] · y[row]. Rows that no slot has are set to zero."""
    program = tl.program_id(0)
    token = program.to(tl.int64)
    if program < num_tokens:
        slots, exists, rows, routed = _load_rows(rows_ptr, token, num_rows, TOP_K, SLOTS)
        if probs_ptr is not None:
            probs = tl.load(probs_ptr + slots, mask=routed, other=0.0).to(tl.float32)[:, None]
        dprobs = tl.zeros([SLOTS], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            mask = routed[:, None] & (columns < WIDTH)
            x = tl.load(x_ptr + token * x_stride + columns, mask=columns < WIDTH, other=0.0)
            if y_ptr is not None:
                y = tl.load(y_ptr + rows * y_stride + columns, mask=mask, other=0.0)
                dprobs += tl.sum(x.to(tl.float32) * y.to(tl.float32), axis=1)
            if probs_ptr is not None:
                tl.store(output_ptr + rows * WIDTH + columns, x.to(tl.float32) * probs, mask=mask)
            else:
                tl.store(output_ptr + rows * WIDTH + columns, x, mask=mask)
        if y_ptr is not None:
            tl.store(dprobs_ptr + slots, dprobs, mask=exists)
    # The first programs each clear one expert's padding, and all share the rows after the last expert.
    if program < EXPERTS:
        first = tl.load(offsets_ptr + program - 1, mask=program > 0, other=0) + tl.load(kept_ptr + program)
        _clear_rows(output_ptr, first, tl.minimum(tl.load(offsets_ptr + program), num_rows), 1, WIDTH, BLOCK)
    _clear_rows(
        output_ptr, tl.load(offsets_ptr + EXPERTS - 1) + program, num_rows, tl.num_programs(0), WIDTH, BLOCK
    )


@triton.jit(do_not_specialize=["num_rows"])
def gather_tokens(
    y_ptr, output_ptr, rows_ptr, probs_ptr, y_stride, num_rows,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """output[token] = Σ prob · y[row], in fp32."""
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    slots, _, rows, routed = _load_rows(rows_ptr, token, num_rows, TOP_K, SLOTS)
    y = tl.load(y_ptr + rows * y_stride + columns, mask=routed[:, None] & (columns < WIDTH), other=0.0).to(
        tl.float32
    )
    if probs_ptr is not None:
        y *= tl.load(probs_ptr + slots, mask=routed, other=0.0).to(tl.float32)[:, None]
    tl.store(output_ptr + token * WIDTH + columns, tl.sum(y, axis=0, keep_dims=True), mask=columns < WIDTH)


@triton.jit(do_not_specialize=["num_rows"])
def reorder_chunks(
    x_ptr, output_ptr, sizes_ptr, order_ptr, x_stride, num_rows, INVERSE: tl.constexpr, CHUNKS: tl.constexpr,
    WIDTH: tl.constexpr, CHUNK_BLOCK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program finds the chunk of each of its output rows, and copies the row from there."""
    index = tl.arange(0, CHUNK_BLOCK)
    sizes = tl.load(sizes_ptr + index, mask=index < CHUNKS, other=0).to(tl.int32)
    order = tl.load(order_ptr + index, mask=index < CHUNKS, other=-1)
    known = (order >= 0) & (order < CHUNKS)
    order = tl.where(known, order, 0).to(tl.int32)
    sources = tl.gather(tl.cumsum(sizes, axis=0) - sizes, order, 0)
    sizes = tl.where(known, tl.gather(sizes, order, 0), 0)
    targets = tl.cumsum(sizes, axis=0) - sizes
    if INVERSE:
        sources, targets = targets, sources
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    within = rows - targets[None, :]
    found = tl.where((within >= 0) & (within < sizes[None, :]), sources[None, :] + within, -1)
    source = tl.max(found, axis=1, keep_dims=True).to(tl.int64)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = (rows < num_rows) & (columns < WIDTH)
        x = tl.load(
            x_ptr + source * x_stride + columns, mask=mask & (source >= 0) & (source < num_rows), other=0.0
        )
        tl.store(output_ptr + rows.to(tl.int64) * WIDTH + columns, x, mask=mask)
