// Stands in for the package's ptx_matmul.cuh on a CPU.
#pragma once
#include "ptx_warp.cuh"

struct uint4 { u32 x, y, z, w; };
INLINE int __float_as_int(float value) { return reinterpret_cast<int&>(value); }
INLINE void atomicMax(int* to, int value) { *to = max(*to, value); }
INLINE void atomicMin(u32* to, u32 value) { *to = min(*to, value); }
INLINE u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    u32 word = 0;
    for (int i = 0; i < 4; ++i) word |= ((u64(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return word;
}
INLINE int __reduce_max_sync(u32, int value) {
    exchange(&value, 1, [&](auto& lanes) { for (auto& other : lanes) value = max(value, int(other[0])); });
    return value;
}

// The test's encoder describes fp32 as pairs of 16-bit values.
template <bool ADD> void store_floats(const TensorMap& map, int column, Corner at, u32 from) {
    self->stores.open.push_back([=] {
        for_box(map, 2 * column, at, from, self->shared, [](auto& near, auto* far) {
            float* to = reinterpret_cast<float*>(far);
            if (far && u64(far) % 4 == 0) *to = (ADD ? *to : 0) + reinterpret_cast<float&>(near);
        });
    });
}

template <int BLOCKS> void broadcast(u32 to, uint4 words, u32 barrier) {
    for (int rank = 0; rank < BLOCKS; ++rank)
        shared_at<uint4>(to, neighbour<BLOCKS>(rank)) = words, update(barrier, 1, 0, neighbour<BLOCKS>(rank));
}

INLINE float larger_magnitude(float peak, float value) { return peak != peak || peak > fabsf(value) ? peak : fabsf(value); }
template <bool E5M2> float from_fp8(u32 bits) {
    return E5M2 ? float(Pair{bits << 8}.values[0]) : 256 * float(Pair{(bits & 0x80) << 8 | (bits & 0x7f) << 7}.values[0]);
}
template <bool E5M2> u32 round_to_fp8(float a, float b, float c, float d) {
    u32 bytes = 0;
    for (const float value : {d, c, b, a}) {
        u32 bits = 0;  // goes up while the next number is nearer, or as near and even
        for (; bits < (E5M2 ? 0x7b : 0x7e); ++bits) {
            const float middle = (from_fp8<E5M2>(bits) + from_fp8<E5M2>(bits + 1)) / 2;
            if (fabsf(value) < middle || fabsf(value) == middle && bits % 2 == 0) break;
        }
        bytes = bytes << 8 | std::signbit(value) << 7 | bits;
    }
    return bytes;
}

// `left(half, term)` is a byte of the lane's upper or lower row.
template <bool ADD, bool E5M2, int N, class Left> void multiply_fp8_later(float (&d)[N], Left left, u64 b) {
    self->matmuls.open.push_back([=, &d] {
        for (int i = 0; i < N; ++i) {
            if (!ADD) d[i] = 0;
            for (int term = 0; term < 32; ++term)
                d[i] += from_fp8<E5M2>(left(i / 2 % 2, term)) * described_fp8(b, i / 4 * 8 + lane() % 4 * 2 + i % 2, term);
        }
    });
}
template <bool ADD, bool E5M2, int N> void wgmma_mixed(float (&d)[N], u64 a, u64 b) {
    const int row = threadIdx.x % 128 / 32 * 16 + lane() / 4;
    multiply_fp8_later<ADD, E5M2>(d, [=](int half, int term) {
        return reinterpret_cast<unsigned char*>(&described(a, false, row + 8 * half, term / 2))[term % 2];
    }, b);
}
template <bool ADD, bool E5M2> void wgmma_mixed(float (&d)[64], const u32* a, u64 b) {
    std::array<unsigned char, 64> rows;
    exchange(a, 4, [&](auto& lanes) {
        for (int i = 0; i < 64; ++i) rows[i] = lanes[lane() / 4 * 4 + i % 16 / 4][i / 32 + i % 32 / 16 * 2] >> i % 4 * 8;
    });
    multiply_fp8_later<ADD, E5M2>(d, [=](int half, int term) { return rows[32 * half + term]; }, b);
}
struct Fp8Descriptor { u64 bits; };
template <bool ADD, bool, bool> void wgmma(float (&d)[128], Fp8Descriptor a, u64 b) { wgmma_mixed<ADD, false>(d, a.bits, b); }
