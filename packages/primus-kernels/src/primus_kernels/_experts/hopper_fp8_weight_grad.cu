// The experts' weight gradients in FP8, from what `kernel.transpose_rows` leaves: blocks of 128 rows with one scale.
//
// FP8's WGMMA sums only along its operands' contiguous axis. So x comes transposed, and dy, which is gathered as it
// lies in memory, is transposed on its way into the registers.
#include "hopper_weight_grad.cuh"

struct Sources {
    u64 of_batch[MICRO_BATCHES];

    INLINE u64 row(int number) const {
        return number < 0 ? 0 : of_batch[u32(number) % MICRO_BATCHES] + u64(u32(number) / MICRO_BATCHES) * OUTPUTS;
    }
};

struct Arguments {
    Gradient gradient;
    TensorMap x;  // [blocks, INPUTS, 128]
    Sources dy;
    const int* rows;      // [blocks, 128]: of dy, or -1
    const float* scales;  // [blocks]
    const int* starts;    // [experts + 1]: each one's first block

    INLINE int steps(int expert) const { return starts[expert + 1] - starts[expert]; }
};

// A warp copies four of every 16 rows. Each lane looks up one of them, a step ahead, or the lookups would set the pace.
INLINE void copy_rows(const Arguments& a, u32 to, u64 own_row, int column) {
    to += threadIdx.x / 8 * ROW_BYTES + (threadIdx.x ^ threadIdx.x / 8) % 8 * 16;
    column += threadIdx.x % 8 * 16;
    UNROLL for (int i = 0; i < 8; ++i) {
        const u64 row = __shfl_sync(ALL_LANES, own_row, 4 * i + threadIdx.x % 32 / 8);
        const bool copies = row && column < OUTPUTS;
        copy_or_clear(to + 16 * i * ROW_BYTES, copies ? reinterpret_cast<const void*>(row + column) : a.rows, copies);
    }
}

INLINE void load(const Arguments& a, u32 base) {
    const int* own = a.rows + threadIdx.x % 32 / 4 * 16 + threadIdx.x / 32 * 4 + threadIdx.x % 4;
    Ring<STAGES> ring{base + RING};
    Tiles tiles;
    for (Tile tile; tiles.claim(a, tile);) {
        const int first = a.starts[tile.expert], end = first + tile.steps();
        int number = own[128 * first];
        ROLLED for (int block = first; block < end; ++block) {
            const u64 row = a.dy.row(number);
            if (block + 1 < end) number = own[128 * (block + 1)];
            const u32 stage = base + ring.stage * STAGE_BYTES;
            ring.wait_empty();
            if (threadIdx.x == 0) {
                arrive_expecting(ring.full(), 2 * HALF_BYTES);
                UNROLL for (int each = 0; each < 2 / CLUSTER; ++each) {
                    const int half = each + blockIdx.x % CLUSTER;
                    const Corner at{tile.input + 128 * half, 0, block};
                    load_tile<128, 64, CLUSTER>(stage + (1 + half) * HALF_BYTES, a.x, at, ring.full());
                }
            }
            copy_rows(a, stage, row, tile.output);
            arrive_after_copies(ring.full());
            ring.advance();
        }
    }
}

// The warp's 16 columns of the 128 rows at `rows`. ldmatrix transposes pairs of bytes, which leaves a lane with two
// adjacent columns, and the terms in the order that `transpose_rows` allows for.
INLINE void load_transposed(Fragment<64>& left, u32 rows, int warp) {
    const u32 own = lane();
    UNROLL for (int step = 0; step < 4; ++step) {
        u32 pairs[4];
        load_matrices_transposed(pairs, rows + (32 * step + own) * ROW_BYTES + (warp ^ own % 8) * 16);
        UNROLL for (int i = 0; i < 4; i += 2) {
            left.pairs[4 * step + i] = __byte_perm(pairs[i], pairs[i + 1], 0x6420);  // the even bytes
            left.pairs[4 * step + i + 1] = __byte_perm(pairs[i], pairs[i + 1], 0x7531);
        }
    }
    pin(left.pairs);
}

INLINE void multiply_transposed(const Arguments& a, u32 base, int warp) {
    Epilogue<true, 1> epilogue{{base + STAGING + warp * 2 * PANEL_BYTES}, a.gradient};
    Ring<STAGES> ring{base + RING};
    Tiles tiles;
    for (Tile tile; tiles.next(a, tile);) {
        float sums[128] = {};
        ROLLED for (int block = a.starts[tile.expert], end = block + tile.steps(); block < end; ++block) {
            const float scale = a.scales[block];
            Fragment<64> left;
            ring.wait_full();
            load_transposed(left, base + ring.stage * STAGE_BYTES, warp);
            add_fp8_step(sums, left, ring, scale);
        }
        epilogue.take(sums, tile, warp, ring);
        UNROLL for (int slice = 0; slice < epilogue.COUNT; ++slice) epilogue.run(slice);
    }
}

GEMM_KERNEL fp8_weight_grad_hopper(const __grid_constant__ Arguments a) {
    run_roles<40>([&](u32 base) { load(a, base); }, [&](u32 base, int warp) { multiply_transposed(a, base, warp); });
}
