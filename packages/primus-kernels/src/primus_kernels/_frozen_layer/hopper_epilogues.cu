// With the norm's gain in the weight W, rms_norm(x) W' is r · (x W'), where r = 1 / sqrt(mean(x²) + eps). So the matmul
// that adds to the residual stream x also sums its squares, and the next one scales its rows. The host also defines:
//
//     EPILOGUE   one of those below
//     PARTS      the tiles across the residual stream, each of which leaves its own sum of squares
//     HEAD       for ROPE, the width of a head
//     QK_NORM    for ROPE, whether each head of q and k is RMS-normalised first
//
// With FP8 operands, sums in 14 bits add far less error than rounding the operands does.
#define FAST_SUMS 1
#include "hopper_matmul.cuh"

enum { RESIDUAL, SWIGLU, ROPE };

struct Arguments {
    Operands x;
    TensorMap out;
    float* squares;          // [PARTS, rows]
    const float4* rotation;  // [rows, HEAD / 4]: the cosine and sine of two angles
    const u32* gains;        // [2, HEAD / 2]: in pairs, those of q's norm and of k's
    const float* scales;     // [rows], of an FP8 input
    int query_columns, key_columns;
    float width, eps, weight_scale;

    INLINE float scale(int row) const { return FP8 ? scales[min(row, x.sizes.rows - 1)] * weight_scale : 1.0f; }
};

INLINE float sum_over_row(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}
// One of the lane's two rows.
INLINE int row_of(int first, int half) { return first + int(lane() / 4) + 8 * half; }
INLINE void round_rows(u32 (&pairs)[64], const float (&sums)[128], const float (&scale)[2]) {
    UNROLL for (int i = 0; i < 64; ++i) pairs[i] = round_pair(sums[2 * i] * scale[i % 2], sums[2 * i + 1] * scale[i % 2]);
}

struct Residual : Results {
    static constexpr int COUNT = 16;
    const Arguments& a;
    u32 loaded;
    float squares[2], scale[2];

    INLINE void prepare(const Tile& tile, int warp) {
        UNROLL for (int half = 0; half < 2; ++half) scale[half] = a.scale(row_of(tile.row + 16 * warp, half));
    }
    INLINE void take(const float (&sums)[128], const Tile& tile, int warp, Ring<STAGES>&) {
        round_rows(held, sums, scale);
        at = {tile.row + 16 * warp, 0, 0}, column = tile.column, squares[0] = squares[1] = 0;
    }
    INLINE void fetch(int panel) const {
        reclaim();
        if (lane() == 0) {
            arrive_expecting(loaded, 2 * PANEL_BYTES);
            load_tile<16, 128>(staging, a.out, at, loaded, column + 64 * panel);
        }
        __syncwarp();
    }
    // For 16 columns.
    INLINE void add(int step) {
        u32 pairs[4];
        float total[8], branch[8];
        load_fragment<16>(pairs, staging, step % 8);
        widen_pairs(total, pairs);
        widen_pairs(branch, part<4>(held, 4 * step));
        UNROLL for (int i = 0; i < 8; ++i) {
            total[i] += branch[i];
            squares[fragment_half(i)] += total[i] * total[i];
        }
        round_pairs(pairs, total);
        store_fragment<16>(staging, pairs, step % 8);
    }
    INLINE void run(int slice) {
        const int panel = slice / 8 * 2, phase = slice % 8;
        if (phase == 0) fetch(panel);
        if (phase == 3) wait(loaded, slice / 8);
        if (phase >= 3 && phase < 7) UNROLL for (int i = 0; i < 2; ++i) add(4 * panel + 2 * (phase - 3) + i);
        if (phase == 6) send(a.out, panel, false);
        if (slice == COUNT - 1) UNROLL for (int half = 0; half < 2; ++half) {
            const float sum = sum_over_row(squares[half]);
            const int row = row_of(at.row, half), rows = a.x.sizes.rows;
            if (lane() % 4 == 0 && row < rows && column < a.x.sizes.columns) a.squares[u64(column / 256) * rows + row] = sum;
        }
    }
};

struct Normed : Results {
    const Arguments& a;
    float scale[2];

    INLINE int row(int first, int half) const { return min(row_of(first, half), a.x.sizes.rows - 1); }
    INLINE void prepare(const Tile& tile, int warp) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const float* squares = a.squares + row(tile.row + 16 * warp, half);
            scale[half] = 0;
            UNROLL for (int first = 0; first < PARTS; first += 4)
                if (const int each = first + lane() % 4; each < PARTS) scale[half] += squares[u64(each) * a.x.sizes.rows];
        }
        UNROLL for (int half = 0; half < 2; ++half)
            scale[half] = rsqrtf(sum_over_row(scale[half]) / a.width + a.eps) * a.scale(row_of(tile.row + 16 * warp, half));
    }
    INLINE void take(const float (&sums)[128], const Tile& tile, int warp, Ring<STAGES>&) {
        round_rows(held, sums, scale);
        at = {tile.row + 16 * warp, 0, 0}, column = tile.column >> GATED;
    }
};

struct Swiglu : Normed {
    static constexpr int COUNT = 9;

    INLINE void run(int slice) {
        if (slice == COUNT - 1) return store(a.out, 0, false);
        float gate[8], up[8];
        widen_pairs(gate, part<4>(held, 4 * slice));
        widen_pairs(up, part<4>(held, 32 + 4 * slice));
        UNROLL for (int i = 0; i < 8; ++i) gate[i] *= reciprocal_approx(1.0f + exp2_approx(gate[i] * -1.44269504f)) * up[i];
        round_pairs(part<4>(held, 4 * slice), gate);
    }
};

// A lane has two neighbouring columns of every eight, so it also has those half a head away, with which they rotate.
struct Rope : Normed {
    static constexpr int HEADS = 256 / HEAD, PAIRS = HEAD / 4, GROUPS = HEAD / 16, FIRST = QK_NORM * HEADS;
    static constexpr int COUNT = FIRST + GROUPS + 3;
    float4 rotation[2];
    float norms[HEADS][2];

    INLINE bool rotates(int head) const { return column + head * HEAD < a.query_columns + a.key_columns; }
    INLINE void measure(int head) {
        float x[2], squares[2] = {};
        UNROLL for (int i = 0; i < PAIRS; ++i) {
            widen_pair(x[0], x[1], held[head * PAIRS + i]);
            squares[i % 2] += x[0] * x[0] + x[1] * x[1];
        }
        UNROLL for (int half = 0; half < 2; ++half) norms[head][half] = rsqrtf(sum_over_row(squares[half]) / HEAD + a.eps);
    }
    INLINE void widen(float (&x)[2], int head, int group, int half) {
        widen_pair(x[0], x[1], held[head * PAIRS + 2 * group + half]);
        if constexpr (QK_NORM != 0) {
            float gain[2];
            const bool key = column + head * HEAD >= a.query_columns;
            widen_pair(gain[0], gain[1], a.gains[key * HEAD / 2 + 4 * group + lane() % 4]);
            UNROLL for (int i = 0; i < 2; ++i) x[i] *= norms[head][half] * gain[i];
        }
    }
    INLINE void rotate(int head, int group) {
        UNROLL for (int half = 0; half < 2; ++half) {
            u32 &first = held[head * PAIRS + 2 * group + half], &second = (&first)[PAIRS / 2];
            const float4 by = rotation[half];
            float p[2], q[2];
            widen(p, head, group, half);
            widen(q, head, group + GROUPS, half);
            first = round_pair(p[0] * by.x - q[0] * by.y, p[1] * by.z - q[1] * by.w);
            second = round_pair(q[0] * by.x + p[0] * by.y, q[1] * by.z + p[1] * by.w);
        }
    }
    // Each slice loads the angles that the next one needs.
    INLINE void run(int slice) {
        const int group = slice - FIRST;
        if (group < 0) measure(slice);
        if (group > 0 && group <= GROUPS) UNROLL for (int head = 0; head < HEADS; ++head)
            if (rotates(head)) rotate(head, group - 1);
        if (group >= 0 && group < GROUPS) UNROLL for (int half = 0; half < 2; ++half)
            rotation[half] = a.rotation[u64(row(at.row, half)) * PAIRS + 4 * group + lane() % 4];
        if (group == GROUPS || group == GROUPS + 2) store(a.out, group - GROUPS, false);
    }
};

GEMM_KERNEL frozen_matmul_hopper(const __grid_constant__ Arguments a) {
    run_matmul(a.x, [&](u32 base, int warp) {
        const Results results{base + STAGING + warp * 2 * PANEL_BYTES};
        if constexpr (EPILOGUE == RESIDUAL) return Residual{results, a, base + LOADED + 8 * warp};
        else if constexpr (EPILOGUE == SWIGLU) return Swiglu{{results, a}};
        else return Rope{{results, a}};
    });
}
