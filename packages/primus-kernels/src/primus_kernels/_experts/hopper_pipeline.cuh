// What the experts' GEMMs share. One warpgroup loads, and two each sum 64 x 256 values of a tile.
//
// Those two round the finished sums, keep them in registers and start the next tile at once. The epilogue runs in
// slices between that tile's matmuls, so the tensor cores never wait for it. The host defines GATHER, which is not 0
// when an operand's rows are tokens to look up, and CLUSTER: 1, or 2 for pairs of blocks that share an operand.
#pragma once
#include "hopper.cuh"
#include "ptx_matmul.cuh"

constexpr int STAGES = 4;
constexpr int HALF_BYTES = 128 * ROW_BYTES, STAGE_BYTES = 3 * HALF_BYTES, PANEL_BYTES = 16 * ROW_BYTES;
constexpr u32 STAGING = STAGES * STAGE_BYTES, RING = STAGING + 16 * PANEL_BYTES, LOADED = RING + Ring<STAGES>::BYTES;
// For tiles that are claimed as the kernel runs: a barrier and 16 bytes each. The loads are never this many tiles ahead.
constexpr u32 CLAIMS = LOADED + 64, CLAIM_SLOTS = 2 * STAGES, CLAIM_BYTES = 32;

struct Routing {
    const int* offsets;  // or null, for one expert with all the rows
    const int* tokens;   // of each row, or -1
    const char* source;  // the dense matrix that holds those tokens
    int experts, rows;

    INLINE int first(int expert) const { return expert ? end(expert - 1, 0) : 0; }
    INLINE int end(int expert, int first) const { return offsets ? min(max(offsets[expert], first), rows) : rows; }
    INLINE const char* row(u32 token, u32 bytes) const { return source + u64(token) * bytes; }
};

// Hopper's TMA cannot gather, so all the loading threads copy: eight to each row of a panel.
template <int ROWS> struct Gather {
    int token[ROWS / 16];

    INLINE Gather(const int* tokens, int first, int end) {
        UNROLL for (int i = 0; i < ROWS / 16; ++i) {
            const int row = first + 16 * i + threadIdx.x / 8;
            token[i] = row < end ? tokens[row] : -1;
        }
    }
    template <int PANELS, int WIDTH> INLINE void copy(u32 to, const Routing& source, int column, u32 barrier) const {
        to += threadIdx.x / 8 * ROW_BYTES + (threadIdx.x ^ threadIdx.x / 8) % 8 * 16;
        column += threadIdx.x % 8 * 8;
        UNROLL for (int i = 0; i < ROWS / 16; ++i) {
            const char* from = source.row(max(token[i], 0), 2 * WIDTH) + 2 * column;
            pin(from);  // or each panel gets a pointer of its own, and they spill
            UNROLL for (int panel = 0; panel < PANELS; ++panel)
                copy_or_clear(to + (panel * ROWS + 16 * i) * ROW_BYTES, from + panel * ROW_BYTES,
                              token[i] >= 0 && column + 64 * panel < WIDTH);
        }
        arrive_after_copies(barrier);
    }
};

template <int N> INLINE u32 (&part(u32 (&pairs)[64], int first))[N] {
    return *reinterpret_cast<u32(*)[N]>(pairs + first);
}

// A warp's 16 rows of a finished tile, as four panels of 16 pairs a lane. Two panels of shared memory are its own.
struct Results {
    u32 staging;
    Corner at;
    int column;
    u32 held[64];

    INLINE Corner corner(int head) const { return {at.row, head, at.outer}; }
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
};

// For a warpgroup whose rows all lie past the expert's end, which leaves the tensor cores to the other one.
INLINE void skip(Ring<STAGES>& ring, int steps) {
    ROLLED for (int step = 0; step < steps; ++step) {
        ring.wait_full();
        arrive_as_warp<CLUSTER>(ring.empty());
        ring.advance();
    }
}

// The tensor cores sum FP8 products in about 14 bits, so each 128 terms go into fp32 sums of ours. That leaves no
// registers for a finished tile: one warpgroup's additions and epilogue hide behind the other's matmuls instead.
template <class Left>
INLINE void add_fp8_step(float (&sums)[128], const Left& left, Ring<STAGES>& ring, float scale) {
    const u32 stage = SHARED_BASE + ring.stage * STAGE_BYTES;
    UNROLL for (int half = 0; half < 2; ++half) {
        const Operand<128, false> right{stage + (1 + half) * HALF_BYTES};
        float some[64];
        fence_mma();
        wgmma_mixed<false, false>(some, left.at(0), right.at(0));
        UNROLL for (int i = 1; i < 4; ++i) wgmma_mixed<true, false>(some, left.at(i), right.at(i));
        commit_mma();
        finish_mma<0>(some);
        if (half) arrive_as_warp<CLUSTER>(ring.empty());
        UNROLL for (int i = 0; i < 64; ++i) sums[64 * half + i] += scale * some[i];
    }
    ring.advance();
}

// `Left` and `Right` are the operands' layouts. The epilogue can `prepare` for a tile, `take` its sums, and `run` a slice.
// A CLAIMED tile is known only when the one before it has been loaded.
template <class Tiles, class Left, class Right, bool CLAIMED = false, class Work, class Epilogue>
INLINE void multiply(const Work& work, Epilogue& epilogue, u32 base, int warp) {
    Ring<STAGES> ring{base + RING};
    Tiles tiles;
    bool pending = false;
    typename Tiles::Tile tile, following;
    for (bool more = tiles.next(work, tile); more; tile = following) {
        if (tile.idle(warp)) {
            more = tiles.next(work, following);
            skip(ring, tile.steps());
            continue;
        }
        float sums[128];
        u32 used;
        const auto start = [&](auto adds) {
            const u32 stage = SHARED_BASE + ring.stage * STAGE_BYTES;
            ring.wait_full();
            if constexpr (GATHER != 0) fence_shared();
            start_mma<64, adds.value>(sums, Left{stage + warp / 4 * 64 * ROW_BYTES}, Right{stage + HALF_BYTES});
            if constexpr (adds.value) {
                finish_mma<1>();
                arrive_as_warp<CLUSTER>(used);
            }
            used = ring.empty();
            ring.advance();
        };
        start(Flag<false>{});
        epilogue.prepare(tile, warp);
        if constexpr (!CLAIMED) more = tiles.next(work, following);
        const u32 later = tile.steps() - 1;
        UNROLL for (int slice = 0; slice < Epilogue::COUNT; ++slice) {
            ROLLED for (u32 step = slice * later / Epilogue::COUNT; step < (slice + 1) * later / Epilogue::COUNT; ++step)
                start(Flag<true>{});
            if (pending) epilogue.run(slice);
        }
        if constexpr (CLAIMED) more = tiles.next(work, following);
        finish_mma<0>(sums);
        arrive_as_warp<CLUSTER>(used);
        epilogue.take(sums, tile, warp, ring);
        pending = true;
    }
    if (pending) {
        UNROLL for (int slice = 0; slice < Epilogue::COUNT; ++slice) epilogue.run(slice);
    }
}

template <int LOADING_REGISTERS, class Load, class Multiply> INLINE void run_roles(Load load, Multiply multiply) {
    const u32 base = own_shared_base();
    if (threadIdx.x == 0) {
        check_shared_base();
        Ring<STAGES>{base + RING}.init(GATHER ? 129 : 1, 8 * CLUSTER);
        for (int warp = 0; warp < 8; ++warp) init_barrier(base + LOADED + 8 * warp, 1);
        for (int slot = 0; slot < CLAIM_SLOTS; ++slot) init_barrier(base + CLAIMS + CLAIM_BYTES * slot, 1);
        fence_shared();
    }
    sync_cluster<CLUSTER>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        give_up_registers<LOADING_REGISTERS>();
        if (GATHER || threadIdx.x == 0) load(base);
        if constexpr (GATHER != 0) wait_copies();
        __syncwarp();
    } else {
        take_registers<(504 - LOADING_REGISTERS) / 2>();
        multiply(base, warp - 4);
        wait_stores<0>();
    }
    if constexpr (CLUSTER > 1) sync_cluster<CLUSTER>();  // a block's barriers must outlive its neighbour's arrivals
}

#if CLUSTER > 1
#define GEMM_KERNEL extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
#else
#define GEMM_KERNEL extern "C" __global__ void __launch_bounds__(384, 1)
#endif
