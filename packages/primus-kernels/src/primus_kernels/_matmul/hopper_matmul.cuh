// The tiles, loads and sums of a dense a b', on the experts' pipeline. The host defines:
//
//     A_TRANSPOSED, B_TRANSPOSED   whether the sum runs down that operand's rows in memory
//     FP8                          0, or the format of `a`: E4M3 or E5M2. `b` is then in E4M3
//     FAST_SUMS                    optionally, whether E4M3 products are summed in the tensor cores' 14 bits
//     GATED                        whether `b` has two heads, gate and up, each of which gives half of every tile
//
// The two blocks of a cluster take different rows, and each loads half of b's tile for both.
#pragma once
#define GATHER 0
#define CLUSTER 2
#ifndef FAST_SUMS
#define FAST_SUMS 0
#endif
#include "hopper_pipeline.cuh"
#include "ptx_matmul.cuh"

enum { E4M3 = 1, E5M2 };

struct Sizes : Routing {
    int columns, steps;
};
struct Operands {
    TensorMap a, b;  // in boxes of 64 rows
    Sizes sizes;
};

struct Tiles {
    // A band of this many clusters' rows stays in the L2 cache while the columns go by.
    static constexpr u32 BAND = 8;

    struct Tile {
        int row, column, count;
        INLINE int steps() const { return count; }
        INLINE bool idle(int) const { return false; }
    };
    u32 index = blockIdx.x / CLUSTER;

    INLINE bool next(const Routing& routing, Tile& tile) {
        const Sizes& sizes = static_cast<const Sizes&>(routing);
        const u32 down = u32(sizes.rows - 1) / 256 + 1, across = u32(sizes.columns - 1) / 256 + 1;
        if (index >= down * across) return false;
        const u32 top = index / (BAND * across) * BAND, within = index - top * across, height = min(BAND, down - top);
        tile = {int((top + within % height) * 256 + blockIdx.x % CLUSTER * 128), int(within / height * 256), sizes.steps};
        index += gridDim.x / CLUSTER;
        return true;
    }
};
using Tile = Tiles::Tile;

// 128 rows of an operand, from `first` on, for BLOCKS of the cluster.
template <int BLOCKS, bool TRANSPOSED>
INLINE void load_half(u32 to, const TensorMap& map, int first, int head, int depth, u32 barrier) {
    UNROLL for (int row = 0; row < 128; row += 64) {
        const Corner corner{TRANSPOSED ? depth : first + row, head, 0};
        load_box<BLOCKS>(to + row * ROW_BYTES, map, TRANSPOSED ? first + row : depth, corner, barrier);
    }
}

template <class More> INLINE void load(const Operands& x, u32 base, More more) {
    const int half = blockIdx.x % CLUSTER;
    Ring<STAGES> ring{base + RING};
    Tiles tiles;
    for (Tile tile; tiles.next(x.sizes, tile);) {
        const int column = GATED ? tile.column / 2 : tile.column + 128 * half;
        ROLLED for (int depth = 0; depth < 64 * tile.steps(); depth += 64) {
            const u32 stage = base + ring.stage * STAGE_BYTES;
            ring.wait_empty();
            arrive_expecting(ring.full(), STAGE_BYTES);
            load_half<1, A_TRANSPOSED>(stage, x.a, tile.row, 0, depth, ring.full());
            load_half<CLUSTER, B_TRANSPOSED>(stage + (1 + half) * HALF_BYTES, x.b, column, GATED * half, depth, ring.full());
            ring.advance();
        }
        more(tile, ring, base);
    }
}

// Each 128 products go into fp32 sums, as in cuBLAS without its fast accumulation. That leaves no registers for a
// finished tile, so the epilogue runs at once.
template <class Epilogue> INLINE void multiply_fp8(const Sizes& sizes, Epilogue& epilogue, u32 base, int warp) {
    Ring<STAGES> ring{base + RING};
    Tiles tiles;
    const auto left = [&] {
        return Operand<128, false>{SHARED_BASE + ring.stage * STAGE_BYTES + warp / 4 * 64 * ROW_BYTES};
    };
    for (Tile tile; tiles.next(sizes, tile);) {
        float sums[128];
        UNROLL for (int i = 0; i < 128; ++i) sums[i] = 0;
        ring.wait_full();
        auto a = left();
        epilogue.prepare(tile, warp);
        const auto add_step = [&](auto has_next) {
            const u32 stage = SHARED_BASE + ring.stage * STAGE_BYTES, used = ring.empty();
            UNROLL for (int half = 0; half < 2; ++half) {
                const Operand<128, false> b{stage + (1 + half) * HALF_BYTES};
                float some[64];
                fence_mma();
                wgmma_mixed<false, FP8 == E5M2>(some, a.at(0), b.at(0));
                UNROLL for (int i = 1; i < 4; ++i) wgmma_mixed<true, FP8 == E5M2>(some, a.at(i), b.at(i));
                commit_mma();
                if (half) ring.advance();
                if (half && has_next.value) ring.wait_full();
                finish_mma<0>(some);
                if (half && has_next.value) a = left();
                if (half) arrive_as_warp<CLUSTER>(used);
                UNROLL for (int i = 0; i < 64; ++i) sums[64 * half + i] += some[i];
            }
        };
        ROLLED for (int step = 1; step < tile.steps(); ++step) add_step(Flag<true>{});
        add_step(Flag<false>{});
        epilogue.take(sums, tile, warp, ring);
        UNROLL for (int slice = 0; slice < Epilogue::COUNT; ++slice) epilogue.run(slice);
    }
}

struct Fp8Left : Operand<128, false> {
    INLINE Fp8Descriptor at(int step) const { return {Operand::at(step)}; }
};

// `make(base, warp)` gives a warp's epilogue, and `more(tile, ring, base)` loads what that reads from the ring.
template <class Make, class More> INLINE void run_matmul(const Operands& x, Make make, More more) {
    run_roles<24>([&](u32 base) { load(x, base, more); }, [&](u32 base, int warp) {
        auto epilogue = make(base, warp);
        using Left = Operand<A_TRANSPOSED ? 64 : 128, A_TRANSPOSED>;
        using Right = Operand<B_TRANSPOSED ? 64 : 256, B_TRANSPOSED>;
        if constexpr (FP8 == E4M3 && FAST_SUMS) multiply<Tiles, Fp8Left, Right>(x.sizes, epilogue, base, warp);
        else if constexpr (FP8 != 0) multiply_fp8(x.sizes, epilogue, base, warp);
        else multiply<Tiles, Left, Right>(x.sizes, epilogue, base, warp);
    });
}
template <class Make> INLINE void run_matmul(const Operands& x, Make make) {
    run_matmul(x, make, [](const Tile&, Ring<STAGES>&, u32) {});
}
