// A warp's own matrix instructions: transposing moves, and mma. Like ptx.cuh, the tests replace this file on a CPU.
#pragma once
#include "ptx.cuh"

INLINE void store_matrices_transposed(u32 row, const u32* pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}
INLINE void load_matrices_transposed(u32* pairs, u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(row) : "memory");
}
INLINE u32 transpose_matrix(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

INLINE u32 round_pair_to_fp16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
// d += a b, for 16 rows, 16 terms and 8 columns.
template <bool IN_FP16> INLINE void mma(float* d, const u32* a, u32 b_first, u32 b_second) {
#define MMA(element) \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." element "." element ".f32" \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : VALUES_4("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second))
    if constexpr (IN_FP16) MMA("f16");
    else MMA(ELEMENT);
}
