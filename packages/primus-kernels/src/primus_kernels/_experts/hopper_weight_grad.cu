// The experts' weight gradients on Hopper: dy' x over each expert's rows. The host also defines OUTPUTS and INPUTS,
// the widths of dy and x, and ACCUMULATE, which adds the sums to an fp32 tensor in place of rounding them.
//
// GATHER names the operand whose rows are tokens. The blocks of a cluster share the other one.
#include "hopper_pipeline.cuh"

enum { GATHERS_DY = 1, GATHERS_X };

constexpr bool SHARES_DY = GATHER == GATHERS_X;
constexpr int TILE_OUTPUTS = SHARES_DY ? 128 : 128 * CLUSTER, TILE_INPUTS = SHARES_DY ? 256 * CLUSTER : 256;
constexpr int DOWN = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS, ACROSS = (INPUTS + TILE_INPUTS - 1) / TILE_INPUTS;
// Tiles go down a band of outputs first, so that those in flight share their inputs.
constexpr int BAND = 2048 / TILE_OUTPUTS, STEP_BYTES = 64 * ROW_BYTES;

struct Arguments {
    TensorMap dy, x;     // these end where an expert's rows do
    TensorMap out, old;  // the same tensor in 16-bit units, by a warp's rows and by a tile's
    Routing routing;
    float* total;
};

struct Tiles {
    struct Tile {
        int expert, first, end, output, input;
        INLINE int steps() const { return max(u32(end - first + 63) / 64, 1u); }
    };
    int index = int(blockIdx.x / CLUSTER) - int(gridDim.x / CLUSTER), expert = -1, first = 0, end = 0, count = 0;

    INLINE bool next(const Routing& routing, Tile& tile) {
        index += gridDim.x / CLUSTER;
        while (index >= count) {
            if (++expert >= routing.experts) return false;
            index -= count;
            first = end;
            end = routing.end(expert, first);
            count = ACCUMULATE && end == first ? 0 : DOWN * ACROSS;
        }
        const u32 top = u32(index) / (BAND * ACROSS) * BAND, within = index - top * ACROSS;
        const u32 height = min(BAND, DOWN - top), own = blockIdx.x % CLUSTER;
        tile = {expert, first, end, int((top + within % height) * TILE_OUTPUTS + !SHARES_DY * 128 * own),
                int(within / height * TILE_INPUTS + SHARES_DY * 256 * own)};
        return true;
    }
};
using Tile = Tiles::Tile;

// Each of the BLOCKS that share an operand loads its part of the panels for all.
template <int WIDTH, int BLOCKS> INLINE void load_part(u32 to, const TensorMap& map, Corner at, u32 barrier, int column) {
    const int skipped = blockIdx.x % BLOCKS * (WIDTH / BLOCKS);
    load_tile<64, WIDTH / BLOCKS, BLOCKS>(to + skipped / 64 * STEP_BYTES, map, at, barrier, column + skipped);
}

INLINE void load(const Arguments& a, u32 base) {
    Ring<STAGES> ring{base + RING};
    Tiles tiles;
    for (Tile tile; tiles.next(a.routing, tile);) {
        Gather<64> following(a.routing, tile.first, GATHER ? tile.end : 0);
        ROLLED for (int step = 0; step < tile.steps(); ++step) {
            const int row = tile.first + 64 * step;
            const Gather<64> gather = following;
            following = Gather<64>(a.routing, row + 64, GATHER ? tile.end : 0);
            const u32 left = base + ring.stage * STAGE_BYTES, right = left + HALF_BYTES, full = ring.full();
            ring.wait_empty();
            if (threadIdx.x == 0) {
                const Corner at{FAR - tile.end + row, 0, tile.end};
                arrive_expecting(full, STAGE_BYTES - GATHER * HALF_BYTES);
                if (GATHER != GATHERS_DY) load_part<128, SHARES_DY ? CLUSTER : 1>(left, a.dy, at, full, tile.output);
                if (GATHER != GATHERS_X) load_part<256, CLUSTER>(right, a.x, at, full, tile.input);
            }
            if (GATHER == GATHERS_DY) gather.copy<2, OUTPUTS>(left, a.routing, tile.output, full);
            if (GATHER == GATHERS_X) gather.copy<4, INPUTS>(right, a.routing, tile.input, full);
            ring.advance();
        }
        // The old values follow through the ring, 64 columns to a stage.
        ROLLED for (int input = tile.input; input < tile.input + ACCUMULATE * 256; input += 64) {
            ring.wait_empty();
            if (threadIdx.x == 0) {
                arrive_expecting(ring.full(), 2 * HALF_BYTES);
                UNROLL for (int panel = 0; panel < 2; ++panel)
                    load_box<1>(base + ring.stage * STAGE_BYTES + panel * HALF_BYTES, a.old, 2 * input + 64 * panel,
                                {tile.output, 0, tile.expert}, ring.full());
            }
            if (GATHER) arrive(ring.full());
            ring.advance();
        }
    }
}

struct Epilogue : Results {
    static constexpr int COUNT = ACCUMULATE ? 1 : 2;
    const Arguments& a;

    INLINE void take(const float (&sums)[128], const Tile& tile, int warp, Ring<STAGES>& ring) {
        at = {tile.output + 16 * warp, 0, tile.expert}, column = tile.input;
        if constexpr (ACCUMULATE) add(sums, warp, ring);
        else round_pairs(held, sums);
    }
    // In place in the ring. The L2 cache's own fp32 reduction stays under 1 TB/s on an H100.
    INLINE void add(const float (&sums)[128], int warp, Ring<STAGES>& ring) const {
        Ring<STAGES> stored = ring;
        UNROLL for (int panel = 0; panel < 8; ++panel) {
            const u32 own = lane();
            const u32 stage = own_shared_base() + ring.stage * STAGE_BYTES;  // in a cluster, TMA needs the block too
            const u32 rows = stage + panel % 2 * HALF_BYTES + warp * PANEL_BYTES;
            const u32 corner = rows + own / 4 * ROW_BYTES + (own / 4 ^ own / 2 % 2) * 16 + own % 2 * 8;
            if (panel % 2 == 0) ring.wait_full();
            UNROLL for (int i = 0; i < 16; i += 2) {
                float2& old = shared_at<float2>((corner ^ 4 * fragment_column(i)) + fragment_half(i) * 8 * ROW_BYTES);
                old = {old.x + sums[16 * panel + i], old.y + sums[16 * panel + i + 1]};
            }
            fence_shared();
            __syncwarp();
            if (own == 0) store_box(a.out, 2 * column + 64 * panel, at, rows);
            if (panel % 2) commit_stores(), ring.advance();
        }
        const auto release = [&] { arrive_as_warp<CLUSTER>(stored.empty()), stored.advance(); };
        wait_stores_read<3>(), release();
        wait_stores_read<2>(), release();
        wait_stores_read<1>(), release();
        wait_stores_read<0>(), release();
    }
    // The old values then come from memory while the tile is summed.
    INLINE void prepare(const Tile& tile, int warp) const {
        const int output = tile.output + 16 * warp + lane();
        if (ACCUMULATE && lane() < 16 && output < OUTPUTS && tile.input < INPUTS)
            prefetch_bytes(a.total + (u64(tile.expert) * OUTPUTS + output) * INPUTS + tile.input,
                           4 * min(256, INPUTS - tile.input));
    }
    INLINE void run(int slice) {
        if constexpr (!ACCUMULATE) store(a.out, 2 * slice, false);
    }
};

GEMM_KERNEL weight_grad_hopper(const __grid_constant__ Arguments a) {
    run_roles<56>([&](u32 base) { load(a, base); }, [&](u32 base, int warp) {
        Epilogue epilogue{{base + STAGING + warp * 2 * PANEL_BYTES}, a};
        multiply<Tiles, Operand<64, true>, Operand<64, true>>(a.routing, epilogue, base, warp);
    });
}
