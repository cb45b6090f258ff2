// The gradients of Mamba2's queries, keys and gates on Hopper.
//
// A block takes one chunk, and goes through the heads that share its queries and keys, 64 value columns at a time. One
// warpgroup sums their dQ in registers and another their dK, so no single head's share reaches memory.
#include "hopper_chunk.cuh"

struct Arguments {
    TensorMap q, k, v, dout, states, dstates, dq, dk;
    Batch batch;
    const float* gates;
    float* shares;
    float scale;
    int slices;  // of 64 value columns
};

struct Stage {
    static constexpr int BYTES = 2 * SQUARE_BYTES + 2 * KEYS_BYTES + GATES_BYTES;
    u32 v, dout = v + SQUARE_BYTES, state = dout + SQUARE_BYTES, dstate = state + KEYS_BYTES;
    Gates gates{dstate + KEYS_BYTES};
};
struct Shared {
    u32 q = SHARED_BASE, k = q + KEYS_BYTES, staging = k + KEYS_BYTES, stages = staging + 2 * KEYS_BYTES;
    Ring<STAGES> heads{stages + STAGES * Stage::BYTES};
    Ring<1> keys{heads.barriers + heads.BYTES};

    INLINE Stage stage() const { return {stages + heads.stage * Stage::BYTES}; }
};

struct Work {
    Sequence sequence;
    int chunk, key_head, first, end;  // the last two count slices over all heads
};

INLINE void load(const Arguments& a, const Work& work, Shared shared) {
    const Batch& batch = a.batch;
    const Corner keys = batch.corner(work.sequence, work.chunk, work.key_head);
    arrive_expecting(shared.keys.full(), 2 * KEYS_BYTES);
    load_tile<CHUNK, KEYS>(shared.q, a.q, keys, shared.keys.full());
    load_tile<CHUNK, KEYS>(shared.k, a.k, keys, shared.keys.full());
    ROLLED for (int slice = work.first; slice < work.end; ++slice, shared.heads.advance()) {
        const Stage stage = shared.stage();
        const int head = slice / a.slices, column = slice % a.slices * 64;
        const Corner values = batch.corner(work.sequence, work.chunk, head);
        const Corner state{column, head, work.sequence.slot + work.chunk};
        const u32 full = shared.heads.full();
        shared.heads.wait_empty();
        arrive_expecting(full, Stage::BYTES);
        load_tile<CHUNK, 64>(stage.v, a.v, values, full, column);
        load_tile<CHUNK, 64>(stage.dout, a.dout, values, full, column);
        load_tile<64, KEYS>(stage.state, a.states, state, full);
        load_tile<64, KEYS>(stage.dstate, a.dstates, state, full);
        load_gates(stage.gates.address, a.gates, batch.place(work.sequence, work.chunk, head), full);
    }
}

// The two sides are each other's transposes. That of the keys holds only beta's mantissa until a head is added.
template <bool KEY_SIDE> INLINE void differentiate(const Arguments& a, const Work& work, Shared shared, int warp) {
    const u32 own_rows = (KEY_SIDE ? shared.k : shared.q) + warp * WARP_BYTES;
    const u64 first_slice = a.batch.place(work.sequence, work.chunk, 0) * a.slices;
    float total[KEYS / 2] = {};
    shared.keys.wait_full();
    ROLLED for (int slice = work.first; slice < work.end; ++slice) {
        const Stage stage = shared.stage();
        const Gates gates = stage.gates;
        const Operand<CHUNK, false> own{KEY_SIDE ? stage.v : stage.dout}, other{KEY_SIDE ? stage.dout : stage.v};
        float square[32], grad[KEYS / 2];
        shared.heads.wait_full();
        start_mma<64, false>(square, own, other);
        start_mma<64, false>(grad, own, Operand<64, true>{KEY_SIDE ? stage.dstate : stage.state});
        const float kept = dot_tiles<KEYS_BYTES>(stage.state, stage.dstate) * gates.decay();
        const Strength strength[2] = {{gates, 0}, {gates, 1}};
        finish_mma<1>(square);
        float dskip[2] = {};
        if (!KEY_SIDE) {
            const int lead = Gates::own_row(0) - threadIdx.x % 4 * 2;
            UNROLL for (int i = 0; i < 32; ++i)
                if (lead == fragment_column(i) - 8 * fragment_half(i)) dskip[fragment_half(i)] = square[i];
        }
        decay_square<KEY_SIDE>(square, gates);
        UNROLL for (int i = 0; i < 32; ++i)
            square[i] *= a.scale * (KEY_SIDE ? strength[fragment_half(i)].mantissa : gates.column(STRENGTH, i));
        Fragment<CHUNK> dp;
        dp.round(square);
        float factors[2];
        UNROLL for (int half = 0; half < 2; ++half)
            factors[half] = KEY_SIDE ? gates.row(UNTIL_END, half) * strength[half].mantissa
                                     : gates.row(SINCE_START, half) * a.scale;
        finish_mma<0>(grad);
        release_after_loads(shared.heads);
        scale_rows(grad, factors[0], factors[1]);
        const TwoFloats written = KEY_SIDE ? dot_rows(grad, own_rows) : TwoFloats{};
        start_mma<CHUNK, true>(grad, dp, Operand<CHUNK, true>{KEY_SIDE ? shared.q : shared.k});
        finish_mma<0>(grad);
        const TwoFloats along = dot_rows(grad, own_rows);
        UNROLL for (int i = 0; i < KEYS / 2; ++i)
            total[i] += grad[i] * (KEY_SIDE ? strength[fragment_half(i)].power : 1);
        UNROLL for (int half = 0; half < 2; ++half) {
            const float power = strength[half].power, dot = along.values[half];
            store_shares(a.shares, 2 * (first_slice + slice) + KEY_SIDE, half, KEY_SIDE ? -dot * power : dot,
                         (KEY_SIDE ? written.values[half] * power : 0) + (half ? 0 : kept),
                         KEY_SIDE ? dot * reciprocal_approx(strength[half].mantissa) : dskip[half]);
        }
    }
    const u32 staging = shared.staging + KEY_SIDE * KEYS_BYTES + warp * (KEYS_BYTES / 4);
    store_rounded<16>(staging, total);
    fence_shared();
    __syncwarp();
    const Corner corner = a.batch.corner(work.sequence, work.chunk, work.key_head, 16 * warp);
    if (lane() == 0) store_tile<16, KEYS>(KEY_SIDE ? a.dk : a.dq, corner, staging);
    commit_stores();
    wait_stores<0>();
}

extern "C" __global__ void __launch_bounds__(384, 1)
recurrence_mamba2_gradients_hopper(const __grid_constant__ Arguments a) {
    const Batch& batch = a.batch;
    const int key_heads = batch.heads / batch.group, slot = blockIdx.x / key_heads;
    const int key_head = blockIdx.x % key_heads, slices = batch.group * a.slices;
    const Sequence sequence = batch.sequence<CHUNK>(batch.owner<CHUNK>(slot));
    const Work work{sequence, slot - sequence.slot, key_head, key_head * slices, (key_head + 1) * slices};
    if (work.chunk >= count_chunks(sequence)) return;
    const Shared shared;
    if (threadIdx.x == 0) {
        check_shared_base();
        shared.heads.init(1, 8), shared.keys.init(1, 1);
        fence_shared();
    }
    __syncthreads();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        give_up_registers<24>();
        if (threadIdx.x == 0) load(a, work, shared);
    } else {
        take_registers<240>();
        if (warp < 8) differentiate<false>(a, work, shared, warp % 4);
        else differentiate<true>(a, work, shared, warp % 4);
    }
}
