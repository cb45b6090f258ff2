// The instructions that only the GEMMs use. The tests replace this file as they do ptx.cuh.
#pragma once
#include "ptx_warp.cuh"

template <bool ADD> INLINE void store_floats(const TensorMap& map, int column, Corner at, u32 from) {
    if constexpr (!ADD) return store_box(map, column, at, from);
    asm volatile("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
                 ::"r"(from), "l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(FAR) : "memory");
}

// Writes 16 bytes to the same place in each of a cluster's BLOCKS, and arrives on the same barrier there.
template <int BLOCKS> INLINE void broadcast(u32 to, uint4 words, u32 barrier) {
    if constexpr (BLOCKS == 1) {
        shared_at<uint4>(to) = words;
        arrive(barrier);
    } else {
        for (int rank = 0; rank < BLOCKS; ++rank)
            asm volatile("{ .reg .u32 to, barrier; mapa.shared::cluster.u32 to, %0, %2;"
                         " mapa.shared::cluster.u32 barrier, %1, %2;"
                         " mbarrier.arrive.expect_tx.shared::cluster.b64 _, [barrier], 16;"
                         " st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [barrier]; }"
                         ::"r"(to), "r"(barrier), "r"(rank), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                         : "memory");
    }
}

// The larger of `peak` and |value|, or NaN if either is.
INLINE float larger_magnitude(float peak, float value) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(value)));
    return peak;
}
// To four bytes, the lowest first.
template <bool E5M2> INLINE u32 round_to_fp8(float a, float b, float c, float d) {
    u32 bytes;
#define ROUND(format) \
    asm("{ .reg .b16 low, high; cvt.rn.satfinite." format "x2.f32 low, %2, %1;" \
        " cvt.rn.satfinite." format "x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }" \
        : "=r"(bytes) : "f"(a), "f"(b), "f"(c), "f"(d))
    if constexpr (E5M2) ROUND("e5m2");
    else ROUND("e4m3");
    return bytes;
}

// d = a b, or d += a b, for 32 terms. `b` is in E4M3, and `a` in that or E5M2.
#define WGMMA_FP8(left) "wgmma.mma_async.sync.aligned.m64n128k32.f32." left ".e4m3" NAMES_64
#define MULTIPLY_FP8(rest, ...) \
    if constexpr (E5M2) { MULTIPLY_AS(WGMMA_FP8("e5m2") rest, VALUES_64, __VA_ARGS__); } \
    else { MULTIPLY_AS(WGMMA_FP8("e4m3") rest, VALUES_64, __VA_ARGS__); }
template <bool ADD, bool E5M2> INLINE void wgmma_mixed(float (&d)[64], u64 a, u64 b) {
    MULTIPLY_FP8("%64, %65, %66, 1, 1;", "l"(a), "l"(b), "n"(int(ADD)));
}
template <bool ADD, bool E5M2> INLINE void wgmma_mixed(float (&d)[64], const u32* a, u64 b) {
    MULTIPLY_FP8("{%64,%65,%66,%67}, %68, %69, 1, 1;", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)));
}

// With this as its left operand, `wgmma` takes 32 terms in E4M3 where it took 16 of two bytes.
struct Fp8Descriptor { u64 bits; };
template <bool ADD, bool, bool> INLINE void wgmma(float (&d)[128], Fp8Descriptor a, u64 b) {
    MULTIPLY_AS("wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {" NAMES_30 TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8)
                TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, %130, 1, 1;",
                VALUES_128, "l"(a.bits), "l"(b), "n"(int(ADD)));
}
