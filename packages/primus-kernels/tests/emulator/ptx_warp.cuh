// Stands in for the package's ptx_warp.cuh on a CPU.
#pragma once
#include "ptx.cuh"

template <class Copy> void for_transposed(u32 row, Copy copy) {
    exchange(&row, 1, [&](auto& rows) {
        for (int i = 0; i < 8; ++i)
            copy(i, shared_at<_Float16>(rows[i / 2 * 8 + lane() % 4 * 2 + i % 2][0] + lane() / 4 * 2));
    });
}
INLINE void store_matrices_transposed(u32 row, const u32* pairs) {
    for_transposed(row, [&](int i, _Float16& value) { value = reinterpret_cast<const _Float16*>(pairs)[i]; });
}
INLINE void load_matrices_transposed(u32* pairs, u32 row) {
    for_transposed(row, [&](int i, _Float16& value) { reinterpret_cast<_Float16*>(pairs)[i] = value; });
}
INLINE u32 transpose_matrix(u32 pair) {
    Pair result;
    exchange(&pair, 1, [&](auto& lanes) {
        for (int i = 0; i < 2; ++i)
            result.values[i] = Pair{lanes[(lane() % 4 * 2 + i) * 4 + lane() / 8][0]}.values[lane() / 4 % 2];
    });
    return result.bits;
}

INLINE u32 round_pair_to_fp16(float low, float high) { return round_pair(low, high); }
template <bool> void mma(float* d, const u32* a, u32 b_first, u32 b_second) {
    const u32 b[2] = {b_first, b_second};
    float rows[2][16];
    exchange(a, 4, [&](auto& lanes) {
        for (int i = 0; i < 32; ++i)
            rows[i / 16][i % 16] = Pair{lanes[lane() / 4 * 4 + i % 8 / 2][i / 16 + i % 16 / 8 * 2]}.values[i % 2];
    });
    exchange(b, 2, [&](auto& lanes) {
        for (int i = 0; i < 4; ++i)
            for (int term = 0; term < 16; ++term) {
                const Pair right{lanes[(lane() % 4 * 2 + i % 2) * 4 + term % 8 / 2][term / 8]};
                d[i] += rows[i / 2][term] * float(right.values[term % 2]);
            }
    });
}
