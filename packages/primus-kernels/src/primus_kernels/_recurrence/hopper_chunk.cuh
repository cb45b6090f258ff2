// What the recurrence's Hopper kernels share. kernel.py has the formulas, and hopper.py the buffers' layouts.
// The host defines KEYS, the key size rounded up to 64 or 128, and SEGMENT, the chunks between two checkpoints.
#pragma once
#include "hopper.cuh"
#include "ptx_warp.cuh"

constexpr int CHUNK = 64, STAGES = 3, SQUARE_BYTES = CHUNK * ROW_BYTES, KEYS_BYTES = KEYS / 64 * SQUARE_BYTES;
constexpr int WARP_BYTES = 16 * ROW_BYTES;  // a warp's rows of one panel

// Sequences, and their slots as _sequences/kernel.py numbers them

struct Sequence { int row, first, end, slot; };

struct Batch {
    const int* cu_seqlens;
    int sequences, length, heads, group;

    template <int TOKENS> INLINE Sequence sequence(int index) const {
        if (!cu_seqlens) return {index, 0, length, index * ((length + TOKENS - 1) / TOKENS)};
        const int first = uniform(cu_seqlens[index]);
        return {0, first, uniform(cu_seqlens[index + 1]), first / TOKENS + index};
    }
    template <int TOKENS> INLINE int owner(int slot) const {
        if (!cu_seqlens) return slot / ((length + TOKENS - 1) / TOKENS);
        int index = 0;
        for (int above = sequences; above - index > 1;) {
            const int middle = (index + above) / 2;
            if (cu_seqlens[middle] / TOKENS + middle <= slot) index = middle;
            else above = middle;
        }
        return uniform(index);
    }
    // A packed sequence's end is the bound of the tensor map.
    INLINE Corner corner(const Sequence& s, int chunk, int head, int row = 0) const {
        const int token = s.first + chunk * CHUNK + row;
        return cu_seqlens ? Corner{FAR - s.end + token, head, s.end} : Corner{token, head, s.row};
    }
    INLINE u64 place(const Sequence& s, int chunk, int head) const { return u64(s.slot + chunk) * heads + head; }
    // A sequence's start needs no checkpoint, so any two lie at least a segment apart.
    INLINE u64 checkpoint(const Sequence& s, int chunk, int head) const {
        return ((u64(s.row) * length + s.first + chunk * CHUNK) / (SEGMENT * CHUNK) - 1) * heads + head;
    }
};
INLINE int count_chunks(const Sequence& s) { return (s.end - s.first + CHUNK - 1) / CHUNK; }

// An arrival does not wait for earlier loads from shared memory. Those can queue behind WGMMA's reads for longer than
// TMA takes to fill a buffer with the zeros past a sequence's end.
template <int SIZE> INLINE void release_after_loads(Ring<SIZE>& ring) {
    fence_shared();
    ring.release();
}

// Gates

enum Gate { SUM, STRENGTH, SINCE_START, UNTIL_END };  // c in base 2, beta, exp(c) and exp(c_last - c)
constexpr int GATES_BYTES = 4 * CHUNK * 4;
struct alignas(8) TwoFloats { float values[2]; };

// A chunk's gates in shared memory, read for the tokens that are an accumulator's columns or rows.
struct Gates {
    u32 address;

    INLINE float of(Gate gate, int token) const { return shared_at<float>(address + 4 * (gate * CHUNK + token)); }
    INLINE float decay() const { return of(SINCE_START, CHUNK - 1); }
    INLINE float column(Gate gate, int i) const {
        const TwoFloats both = shared_at<TwoFloats>(address + threadIdx.x % 4 * 8 + 4 * (gate * CHUNK + i / 4 * 8));
        return both.values[i % 2];
    }
    INLINE float row(Gate gate, int half) const { return of(gate, own_row(half)); }
    static INLINE int own_row(int half) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
};
INLINE void load_gates(u32 to, const float* gates, u64 place, u32 barrier) {
    load_bytes(to, gates + place * (GATES_BYTES / 4), GATES_BYTES, barrier);
}

// A row's beta as a mantissa times a power of two. A matrix scaled by either beta or its mantissa rounds alike, so the
// errors of the two cancel in the sum for dg, and the second can be divided out again when beta is zero.
struct Strength {
    float mantissa, power;

    INLINE Strength(Gates gates, int half) {
        const u32 bits = shared_at<u32>(gates.address + 4 * (STRENGTH * CHUNK + Gates::own_row(half)));
        mantissa = __int_as_float(bits & 0x7fffff | 0x3f800000), power = __int_as_float(bits & 0xff800000);
    }
};

// Multiplies by G, or its transpose, which clears one triangle. A `gap` of 1 clears the diagonal too.
template <bool TRANSPOSED> INLINE void decay_square(float (&square)[32], Gates gates, int gap = 0) {
    const float rows[2] = {gates.row(SUM, 0), gates.row(SUM, 1)};
    const int lead = Gates::own_row(0) - threadIdx.x % 4 * 2;
    UNROLL for (int i = 0; i < 32; ++i) {
        const int ahead = fragment_column(i) - 8 * fragment_half(i);
        const float span = rows[fragment_half(i)] - gates.column(SUM, i);
        const bool visible = TRANSPOSED ? lead + gap <= ahead : lead - gap >= ahead;
        square[i] = visible ? square[i] * exp2_approx(TRANSPOSED ? -span : span) : 0;
    }
}

// Fragments

template <int N> INLINE void scale_rows(float (&values)[N], float upper, float lower) {
    UNROLL for (int i = 0; i < N; ++i) values[i] *= fragment_half(i) ? lower : upper;
}
template <int ROWS, int N> INLINE void store_rounded(u32 rows, const float (&values)[N]) {
    u32 pairs[N / 2];
    round_pairs(pairs, values);
    store_fragment<ROWS>(rows, pairs);
}
// A warp's 16 columns of a square tile are the rows of its fragment.
INLINE u32 transposed_address(u32 tile, int warp) {
    const u32 own = lane();
    return tile + (own / 16 * 8 + own % 8) * ROW_BYTES + (2 * warp + own / 8 % 2 ^ own % 8) * 16;
}
INLINE void load_transposed(u32 (&pairs)[16], u32 tile, int warp) {
    const u32 address = transposed_address(tile, warp);
    UNROLL for (int i = 0; i < 4; ++i) load_matrices_transposed(pairs + 4 * i, address + i * WARP_BYTES);
}
INLINE void store_transposed(u32 tile, int warp, const float (&values)[32]) {
    u32 pairs[16];
    round_pairs(pairs, values);
    const u32 address = transposed_address(tile, warp);
    UNROLL for (int i = 0; i < 4; ++i) store_matrices_transposed(address + i * WARP_BYTES, pairs + 4 * i);
}

// The state's step, on the transposes of 64 value columns

// Turns S' K' into U'.
INLINE void solve(float (&update)[32], const u32 (&values)[16], Gates gates, u32 inverse) {
    float missing[32];
    widen_pairs(missing, values);
    UNROLL for (int i = 0; i < 32; ++i)
        missing[i] = (missing[i] - update[i] * gates.column(SINCE_START, i)) * gates.column(STRENGTH, i);
    Fragment<CHUNK> rounded;
    rounded.round(missing);
    start_mma<CHUNK, false>(update, rounded, Operand<CHUNK, false>{inverse});
}
// Before a chunk's first matmul: ptxas would wait for any that is under way.
INLINE void decay_state(float (&state)[KEYS / 2], Gates gates) {
    const float decay = gates.decay();
    scale_rows(state, decay, decay);
    pin(state);
}
// Starts to add the outer products of `values`, with column i scaled by `factor(i)`, and the rows of `keys`.
template <class Factor>
INLINE void start_write(float (&state)[KEYS / 2], const float (&values)[32], u32 keys, Factor factor) {
    float scaled[32];
    UNROLL for (int i = 0; i < 32; ++i) scaled[i] = values[i] * factor(i);
    Fragment<CHUNK> rounded;
    rounded.round(scaled);
    start_mma<CHUNK, true>(state, rounded, Operand<CHUNK, true>{keys});
}
// A checkpoint holds the accumulators as they lie in registers.
struct alignas(16) FourFloats { float values[4]; };
INLINE u64 checkpoint_offset(u64 slice) { return slice * (KEYS / 8 * 128) + threadIdx.x % 128; }

// Sums for the gradients of the gates

// This lane's share of the dot products of its two rows with those of a tile.
template <int N> INLINE TwoFloats dot_rows(const float (&values)[N], u32 rows) {
    TwoFloats sums = {};
    u32 pairs[N / 2];
    load_fragment<CHUNK>(pairs, rows);
    UNROLL for (int i = 0; i < N / 2; ++i) {
        float low, high;
        widen_pair(low, high, pairs[i]);
        sums.values[i % 2] = fmaf(values[2 * i], low, fmaf(values[2 * i + 1], high, sums.values[i % 2]));
    }
    return sums;
}
// This thread's share, as one of 256, of the dot product of two tiles with the same layout.
template <int BYTES> INLINE float dot_tiles(u32 left, u32 right) {
    struct alignas(16) FourPairs { u32 pairs[4]; };
    float sums[2] = {};
    UNROLL for (int offset = 0; offset < BYTES; offset += 256 * 16) {
        const u32 own = offset + threadIdx.x % 256 * 16;
        const FourPairs a = shared_at<FourPairs>(left + own), b = shared_at<FourPairs>(right + own);
        float x[8], y[8];
        widen_pairs(x, a.pairs), widen_pairs(y, b.pairs);
        UNROLL for (int i = 0; i < 8; ++i) sums[i % 2] = fmaf(x[i], y[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
}
// Writes a warpgroup's part of `shares` for one of the lane's rows.
INLINE void store_shares(float* shares, u64 part, int half, float dc, float dc_last, float dscalar) {
    const int own = threadIdx.x % 4;
    // Each exchange halves what a lane holds, so that lane n ends with the whole of sum n.
    const float first = (own % 2 ? dc_last : dc) + __shfl_xor_sync(ALL_LANES, own % 2 ? dc : dc_last, 1);
    const float second = dscalar + __shfl_xor_sync(ALL_LANES, dscalar, 1);
    const float sum = (own / 2 ? second : first) + __shfl_xor_sync(ALL_LANES, own / 2 ? first : second, 2);
    if (own < 3) shares[(part * 3 + own) * CHUNK + Gates::own_row(half)] = sum;
}
