// A grouped GEMM on Hopper, with SwiGLU or its gradient as the epilogue. The host defines:
//
//     DEPTH, COLUMNS   the length of each sum, and the result's width (of the gate alone, for SWIGLU)
//     TRANSPOSED       whether a weight is [DEPTH, COLUMNS], and not [COLUMNS, DEPTH]
//     EPILOGUE         one of those below
//     CLUSTER          1, or 2 for pairs of blocks that each load half of the weight's tile for both
//
// One thread loads by TMA, and two warpgroups each sum 64 x 256 values of a tile. They round the finished sums, keep
// them in registers and start the next tile at once. The epilogue runs in slices between that tile's matmuls, so
// the tensor cores never wait for it.
#include "hopper.cuh"

enum { PLAIN, SWIGLU, SWIGLU_GRADIENT };

constexpr int STAGES = 4, STEPS = (DEPTH + 63) / 64, SLICES = 16;
constexpr int TILE_ROWS = 128 * CLUSTER, TILE_COLUMNS = EPILOGUE == SWIGLU ? 128 : 256;
constexpr int ACROSS = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
// Tiles go down a band of rows first, so that those in flight share their inputs.
constexpr int BAND = 2048 / TILE_ROWS;
constexpr int HALF_BYTES = 128 * ROW_BYTES, STAGE_BYTES = 3 * HALF_BYTES, PANEL_BYTES = 16 * ROW_BYTES;
constexpr u32 STAGING = STAGES * STAGE_BYTES, RING = STAGING + 16 * PANEL_BYTES, LOADED = RING + Ring<STAGES>::BYTES;

// In the maps, gate and up are two heads. Those of `out` and `extra` end where an expert's rows do.
struct Arguments {
    TensorMap x, weight, out;
    TensorMap extra;     // the activation that SWIGLU writes, or the gate and up that SWIGLU_GRADIENT reads
    const int* offsets;  // or null, for one expert with all the rows
    int experts, rows;
};

struct Tile { int expert, row, end, column; };

// Each warp walks through the experts by itself, and finds the same tiles.
struct Tiles {
    int index = int(blockIdx.x / CLUSTER) - int(gridDim.x / CLUSTER), expert = -1, first = 0, end = 0, down = 0;

    INLINE bool next(const Arguments& a, Tile& tile) {
        index += gridDim.x / CLUSTER;
        while (index >= down * ACROSS) {
            if (++expert >= a.experts) return false;
            index -= down * ACROSS;
            first = end;
            end = a.offsets ? min(max(a.offsets[expert], first), a.rows) : a.rows;
            down = u32(end - first + TILE_ROWS - 1) / TILE_ROWS;
        }
        const u32 top = u32(index) / (BAND * ACROSS) * BAND, within = index - top * ACROSS;
        const u32 height = min(BAND, down - top);
        const int row = first + (top + within % height) * TILE_ROWS + blockIdx.x % CLUSTER * 128;
        tile = {expert, row, end, int(within / height) * TILE_COLUMNS};
        return true;
    }
};

INLINE void load(const Arguments& a, u32 base) {
    Ring<STAGES> ring{base + RING};
    Tiles tiles;
    for (Tile tile; tiles.next(a, tile);) {
        ROLLED for (int depth = 0; depth < DEPTH; depth += 64) {
            const u32 stage = base + ring.stage * STAGE_BYTES;
            ring.wait_empty();
            arrive_expecting(ring.full(), STAGE_BYTES);
            load_tile<128, 64>(stage, a.x, {tile.row, 0, 0}, ring.full(), depth);
            UNROLL for (int each = 0; each < 2 / CLUSTER; ++each) {
                const int half = each + blockIdx.x % CLUSTER;
                const u32 to = stage + (1 + half) * HALF_BYTES;
                if constexpr (TRANSPOSED)
                    load_tile<64, 128, CLUSTER>(to, a.weight, {depth, 0, tile.expert},
                                                ring.full(), tile.column + 128 * half);
                else if constexpr (EPILOGUE == SWIGLU)
                    load_tile<128, 64, CLUSTER>(to, a.weight, {tile.column, half, tile.expert}, ring.full(), depth);
                else
                    load_tile<128, 64, CLUSTER>(to, a.weight, {tile.column + 128 * half, 0,
                                                tile.expert}, ring.full(), depth);
            }
            ring.advance();
        }
    }
}

INLINE float sigmoid(float x) { return reciprocal_approx(1.0f + exp2_approx(x * -1.44269504f)); }

template <int N> INLINE u32 (&part(u32 (&pairs)[64], int first))[N] {
    return *reinterpret_cast<u32(*)[N]>(pairs + first);
}

// A warp's 16 rows of a finished tile, as four panels of 16 pairs a lane. Two panels of shared memory are its own.
struct Epilogue {
    const Arguments& a;
    u32 staging, loaded;
    int row, end, column;
    u32 held[64];

    INLINE Corner corner(int head) const { return {FAR - end + row, head, end}; }
    INLINE void reclaim() const {
        wait_stores_read();
        __syncwarp();
    }
    // The second panel is the first one's `up`, or else the next 64 columns.
    INLINE void send(const TensorMap& map, int panel, bool gate_and_up) const {
        fence_shared();
        __syncwarp();
        if (lane() == 0) {
            store_tile<16, 64>(map, corner(0), staging, column + 64 * panel);
            store_tile<16, 64>(map, corner(gate_and_up), staging + PANEL_BYTES, column + 64 * (panel + !gate_and_up));
        }
        commit_stores();
    }
    INLINE void store(const TensorMap& map, int panel, bool gate_and_up) {
        reclaim();
        store_fragment<16>(staging, part<16>(held, 16 * panel));
        store_fragment<16>(staging + PANEL_BYTES, part<16>(held, 16 * (panel + 1 + gate_and_up)));
        send(map, panel, gate_and_up);
    }
    // The activation takes the gate's place.
    INLINE void activate(int first) {
        float gate[8], up[8];
        widen_pairs(gate, part<4>(held, first));
        widen_pairs(up, part<4>(held, 32 + first));
        UNROLL for (int i = 0; i < 8; ++i) gate[i] = gate[i] * sigmoid(gate[i]) * up[i];
        round_pairs(part<4>(held, first), gate);
    }
    INLINE void fetch(int panel) const {
        reclaim();
        if (lane() == 0) {
            arrive_expecting(loaded, 2 * PANEL_BYTES);
            UNROLL for (int head = 0; head < 2; ++head)
                load_tile<16, 64>(staging + head * PANEL_BYTES, a.extra, corner(head), loaded, column + 64 * panel);
        }
        __syncwarp();
    }
    // Replaces 16 columns of the fetched gate and up by their gradients.
    INLINE void differentiate(int step) {
        u32 gates[4], ups[4];
        float gate[8], up[8], upstream[8];
        load_fragment<16>(gates, staging, step % 4);
        load_fragment<16>(ups, staging + PANEL_BYTES, step % 4);
        widen_pairs(gate, gates);
        widen_pairs(up, ups);
        widen_pairs(upstream, part<4>(held, 4 * step));
        UNROLL for (int i = 0; i < 8; ++i) {
            const float s = sigmoid(gate[i]), scaled = upstream[i] * s, dup = scaled * gate[i];
            gate[i] = up[i] * fmaf(dup, 1.0f - s, scaled);
            up[i] = dup;
        }
        round_pairs(gates, gate);
        round_pairs(ups, up);
        store_fragment<16>(staging, gates, step % 4);
        store_fragment<16>(staging + PANEL_BYTES, ups, step % 4);
    }

    INLINE void run(int slice) {
        if constexpr (EPILOGUE == PLAIN) {
            if (slice % 8 == 0) store(a.out, slice / 4, false);
        } else if constexpr (EPILOGUE == SWIGLU) {
            if (slice == 0 || slice == 4) store(a.out, slice / 4, true);
            else if (slice > 4 && slice <= 12) activate(4 * (slice - 5));
            else if (slice == 13) store(a.extra, 0, false);
        } else if (slice % 4 == 0) {
            fetch(slice / 4);
        } else if (slice % 4 > 1) {
            if (slice % 4 == 2) wait(loaded, slice / 4 % 2);
            const int step = slice / 4 * 4 + slice % 2 * 2;
            differentiate(step);
            differentiate(step + 1);
            if (slice % 4 == 3) send(a.out, slice / 4, true);
        }
    }
};

INLINE void multiply(const Arguments& a, u32 base, int warp) {
    Ring<STAGES> ring{base + RING};
    Epilogue epilogue{a, base + STAGING + warp * 2 * PANEL_BYTES, base + LOADED + 8 * warp};
    Tiles tiles;
    bool pending = false;
    Tile tile, following;
    for (bool more = tiles.next(a, tile); more; tile = following) {
        float sums[128];
        u32 used;
        const auto start = [&](auto adds) {
            const u32 stage = SHARED_BASE + ring.stage * STAGE_BYTES;
            ring.wait_full();
            start_mma<64, adds.value>(sums, Operand<128, false>{stage + warp / 4 * 64 * ROW_BYTES},
                                          Operand<TRANSPOSED ? 64 : 256, TRANSPOSED>{stage + HALF_BYTES});
            if constexpr (adds.value) {
                finish_mma<1>();
                arrive_as_warp<CLUSTER>(used);
            }
            used = ring.empty();
            ring.advance();
        };
        start(Flag<false>{});
        more = tiles.next(a, following);
        UNROLL for (int slice = 0; slice < SLICES; ++slice) {
            ROLLED for (int step = slice * (STEPS - 1) / SLICES; step < (slice + 1) * (STEPS - 1) / SLICES; ++step)
                start(Flag<true>{});
            if (pending) epilogue.run(slice);
        }
        finish_mma<0>(sums);
        arrive_as_warp<CLUSTER>(used);
        round_pairs(epilogue.held, sums);
        epilogue.row = tile.row + 16 * warp, epilogue.end = tile.end, epilogue.column = tile.column;
        pending = true;
    }
    if (pending) {
        UNROLL for (int slice = 0; slice < SLICES; ++slice) epilogue.run(slice);
    }
    wait_stores<0>();
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
grouped_gemm_hopper(const __grid_constant__ Arguments a) {
    const u32 base = own_shared_base();
    if (threadIdx.x == 0) {
        check_shared_base();
        Ring<STAGES>{base + RING}.init(1, 8 * CLUSTER);
        for (int warp = 0; warp < 8; ++warp) init_barrier(base + LOADED + 8 * warp, 1);
        fence_shared();
    }
    sync_cluster<CLUSTER>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        give_up_registers<40>();
        if (threadIdx.x == 0) load(a, base);
        __syncwarp();
    } else {
        take_registers<232>();
        multiply(a, base, warp - 4);
    }
    if constexpr (CLUSTER > 1) sync_cluster<CLUSTER>();  // a block's barriers must outlive its neighbour's arrivals
}
