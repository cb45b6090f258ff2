// The tiles and the epilogue of the experts' weight gradients, dy' x over each expert's rows. The host also defines
// OUTPUTS and INPUTS, the widths of dy and x, and ACCUMULATE, which adds the sums to an fp32 tensor in place of
// rounding them.
//
// GATHER names the operand whose rows are tokens. The blocks of a cluster share the other one.
#pragma once
#include "hopper_floats.cuh"

enum { GATHERS_DY = 1, GATHERS_X };

constexpr bool SHARES_DY = GATHER == GATHERS_X;
constexpr int TILE_OUTPUTS = SHARES_DY ? 128 : 128 * CLUSTER, TILE_INPUTS = SHARES_DY ? 256 * CLUSTER : 256;
constexpr int DOWN = (OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS, ACROSS = (INPUTS + TILE_INPUTS - 1) / TILE_INPUTS;
// Tiles go down a band of outputs first, so that those in flight share their inputs.
constexpr int BAND = 2048 / TILE_OUTPUTS;

struct Gradient {
    TensorMap out;
    int* claimed;  // how many tiles, from 0
    int experts;
};

// A tile's time grows with its expert's rows, so a fixed schedule would be uneven. A cluster claims the next tile when
// it has loaded its last. Each tile still has one writer, so the bits do not depend on who claims it.
struct Tiles {
    struct Tile {
        int expert, count, output, input;
        INLINE int steps() const { return count; }
        INLINE bool idle(int) const { return false; }
    };
    u32 taken = 0;

    INLINE u32 slot() const { return own_shared_base() + CLAIMS + taken % CLAIM_SLOTS * CLAIM_BYTES; }
    template <class Arguments> static INLINE uint4 find(const Arguments& a) {
        u32 index, expert, count;
        do {
            index = atomicAdd(a.gradient.claimed, 1), expert = index / (DOWN * ACROSS);
            if (expert >= a.gradient.experts) return {};
            count = a.steps(expert);
        } while (count == 0);
        const u32 place = index % (DOWN * ACROSS), top = place / (BAND * ACROSS) * BAND, within = place - top * ACROSS;
        const u32 height = min(BAND, DOWN - top);
        return {expert, count, (top + within % height) * TILE_OUTPUTS, within / height * TILE_INPUTS};
    }
    // For the loading threads.
    template <class Arguments> INLINE bool claim(const Arguments& a, Tile& tile) {
        if (threadIdx.x == 0 && blockIdx.x % CLUSTER == 0) broadcast<CLUSTER>(slot() + 16, find(a), slot());
        if constexpr (GATHER != 0) __syncwarp();
        return next(a, tile);
    }
    template <class Arguments> INLINE bool next(const Arguments&, Tile& tile) {
        wait(slot(), taken / CLAIM_SLOTS % 2);
        const auto [expert, count, output, input] = shared_at<uint4>(slot() + 16);
        const u32 own = blockIdx.x % CLUSTER;
        tile = {int(expert), int(count), int(output + !SHARES_DY * 128 * own), int(input + SHARES_DY * 256 * own)};
        ++taken;
        return count;
    }
};
using Tile = Tiles::Tile;

// ADJACENT is as for `send_floats`. Of the eight panels of fp32 sums, HELD wait in registers for the next tile's matmuls.
template <bool ADJACENT, int HELD> struct Epilogue : Results {
    static constexpr int COUNT = ACCUMULATE ? HELD : 2, SENT = 8 - HELD;
    const Gradient& gradient;
    float later[16 * HELD];

    INLINE void prepare(const Tile&, int) const {}
    INLINE void add(const float* values, int panel) const {
        send_floats<true, ADJACENT>(gradient.out, column, at, staging, values, panel);
    }
    INLINE void take(const float (&sums)[128], const Tile& tile, int warp, Ring<STAGES>&) {
        at = {tile.output + 16 * warp, 0, tile.expert}, column = tile.input;
        if constexpr (ACCUMULATE) {
            UNROLL for (int panel = 0; panel < SENT; ++panel) add(sums + 16 * panel, panel);
            UNROLL for (int i = 0; i < 16 * HELD; ++i) later[i] = sums[16 * SENT + i];
        } else {
            round_pairs(held, sums);
        }
    }
    INLINE void run(int slice) {
        if constexpr (ACCUMULATE) {
            add(later + 16 * slice, SENT + slice);
        } else {
            reclaim();
            const u32 own = lane(), row = ADJACENT ? own / 16 * 16 + own % 8 * 2 + own / 8 % 2 : own;
            UNROLL for (int step = 0; step < 8; ++step)
                store_matrices(fragment_address<16>(staging, row, step), held + 32 * slice + 4 * step);
            send(gradient.out, 2 * slice, false);
        }
    }
};
