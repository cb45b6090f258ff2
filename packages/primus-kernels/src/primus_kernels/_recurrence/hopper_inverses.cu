// The delta rule's T for every chunk, on Hopper. The host defines WARPS.
//
// A warp inverts a whole chunk in registers, in blocks of 16 x 16, and skips those above the diagonal. WGMMA could
// skip none, and would send every intermediate through shared memory.
#include "hopper_chunk.cuh"

constexpr int BLOCKS = CHUNK / 16, OWN_BYTES = KEYS_BYTES + SQUARE_BYTES + GATES_BYTES;

struct Arguments {
    TensorMap k, inverses;
    Batch batch;
    const float* gates;
    int places;  // slots times heads
};

// A stable recurrence keeps T's entries near 1, so fp16's three extra bits over bf16 come free.
struct Rounded {
    u32 pairs[4];

    INLINE Rounded transposed() const {
        return {transpose_matrix(pairs[0]), transpose_matrix(pairs[2]), transpose_matrix(pairs[1]),
                transpose_matrix(pairs[3])};
    }
};
struct Sums {
    float values[8] = {};

    // Adds a b'.
    template <bool IN_FP16 = true> INLINE Sums& add(const Rounded& a, const Rounded& b) {
        mma<IN_FP16>(values, a.pairs, b.pairs[0], b.pairs[2]);
        mma<IN_FP16>(values + 4, a.pairs, b.pairs[1], b.pairs[3]);
        return *this;
    }
    INLINE Rounded rounded() const {
        Rounded result;
        UNROLL for (int i = 0; i < 4; ++i) result.pairs[i] = round_pair_to_fp16(values[2 * i], values[2 * i + 1]);
        return result;
    }
};
INLINE int block_row(int i) { return threadIdx.x % 32 / 4 + 8 * fragment_half(i); }
INLINE int block_column(int i) { return threadIdx.x % 4 * 2 + fragment_column(i); }

// -beta K K' * G, on and below the diagonal's blocks. What lies above the diagonal within them is never used.
INLINE void negated_system(Sums (&system)[BLOCKS][BLOCKS], u32 k, Gates gates) {
    const u32 own = lane();
    UNROLL for (int step = 0; step < KEYS / 16; ++step) {
        Rounded keys[BLOCKS];
        UNROLL for (int i = 0; i < BLOCKS; ++i)
            load_matrices(keys[i].pairs, fragment_address<CHUNK>(k + i * WARP_BYTES, own, step));
        UNROLL for (int i = 0; i < BLOCKS; ++i)
            UNROLL for (int j = 0; j <= i; ++j) system[i][j].add<false>(keys[i], keys[j]);
    }
    UNROLL for (int i = 0; i < BLOCKS; ++i)
        UNROLL for (int j = 0; j <= i; ++j)
            UNROLL for (int n = 0; n < 8; ++n) {
                const int row = 16 * i + block_row(n);
                const float decay = exp2_approx(gates.of(SUM, row) - gates.column(SUM, 8 * j + n));
                system[i][j].values[n] *= decay * -gates.of(STRENGTH, row);
            }
}

// Doubles the solved blocks on the diagonal, as kernel.py's `_invert` does.
INLINE Sums invert_diagonal(const Sums& system) {
    const auto corners = [&](int level) {
        Sums kept;
        UNROLL for (int n = 0; n < 8; ++n)
            if (block_row(n) > block_column(n) && (block_row(n) ^ block_column(n)) >> level == 1)
                kept.values[n] = system.values[n];
        return kept;
    };
    Sums inverse = corners(0);
    UNROLL for (int n = 0; n < 8; ++n)
        if (block_row(n) == block_column(n)) inverse.values[n] = 1;
    UNROLL for (int level = 1; level < 4; ++level) {
        const Rounded solved = inverse.rounded();
        inverse.add(solved, Sums().add(solved.transposed(), corners(level).rounded()).rounded());
    }
    return inverse;
}

// Forward substitution by blocks. Those above the diagonal stay as they are in `tile`.
INLINE void invert(const Sums (&system)[BLOCKS][BLOCKS], u32 tile) {
    const auto store = [&](int i, int j, const Sums& block) {
        u32 pairs[4];
        round_pairs(pairs, block.values);
        store_fragment<CHUNK>(tile + i * WARP_BYTES, pairs, j);
    };
    Sums diagonal[BLOCKS];
    UNROLL for (int i = 0; i < BLOCKS; ++i) diagonal[i] = invert_diagonal(system[i][i]);
    wait_stores_read();
    __syncwarp();
    Rounded transposes[BLOCKS][BLOCKS];
    UNROLL for (int i = 0; i < BLOCKS; ++i) {
        const Rounded solved = diagonal[i].rounded();
        store(i, i, diagonal[i]);
        if (i < BLOCKS - 1) transposes[i][i] = solved.transposed();
        UNROLL for (int j = 0; j < i; ++j) {
            Sums known, block;
            UNROLL for (int n = j; n < i; ++n) known.add(transposes[n][j], system[i][n].rounded());
            store(i, j, block.add(solved, known.rounded()));
            if (i < BLOCKS - 1) transposes[i][j] = block.rounded().transposed();
        }
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
recurrence_inverses_hopper(const __grid_constant__ Arguments a) {
    const Batch& batch = a.batch;
    const int warp = uniform(threadIdx.x / 32), stride = gridDim.x * WARPS;
    const u32 k = SHARED_BASE + warp * OWN_BYTES, tile = k + KEYS_BYTES;
    const u32 full = SHARED_BASE + WARPS * OWN_BYTES + 8 * warp;
    const Gates gates{tile + SQUARE_BYTES};
    const auto load = [&](int place) {
        if (place >= a.places) return;
        const int slot = place / batch.heads, key_head = place % batch.heads / batch.group;
        const Sequence sequence = batch.sequence<CHUNK>(batch.owner<CHUNK>(slot));
        fence_shared();  // as in `release_after_loads`
        __syncwarp();
        if (lane() == 0) {
            arrive_expecting(full, KEYS_BYTES + GATES_BYTES);
            load_tile<CHUNK, KEYS>(k, a.k, batch.corner(sequence, slot - sequence.slot, key_head), full);
            load_gates(gates.address, a.gates, place, full);
        }
        __syncwarp();
    };
    if (lane() == 0) {
        check_shared_base();
        init_barrier(full, 1);
        fence_shared();
    }
    load(blockIdx.x * WARPS + warp);
    const u32 zeros[16] = {};
    UNROLL for (int i = 0; i < BLOCKS; ++i) store_fragment<CHUNK>(tile + i * WARP_BYTES, zeros);

    u32 phase = 0;
    ROLLED for (int place = blockIdx.x * WARPS + warp; place < a.places; place += stride, phase ^= 1) {
        Sums system[BLOCKS][BLOCKS];
        wait(full, phase);
        negated_system(system, k, gates);
        load(place + stride);
        invert(system, tile);
        fence_shared();
        __syncwarp();
        if (lane() == 0) store_tile<CHUNK, 64>(a.inverses, {0, place % batch.heads, place / batch.heads}, tile);
        commit_stores();
    }
    wait_stores<0>();
}
