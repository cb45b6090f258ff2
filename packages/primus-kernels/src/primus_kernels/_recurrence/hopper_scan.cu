// The recurrence's scans on Hopper. The host defines DELTA and PASS.
//
// A block carries 64 value columns of one head's state along a sequence. One thread loads by TMA, one warpgroup works
// out P ahead of time, and another holds the state's transpose, so that each result is the next matmul's left operand.
#include "hopper_chunk.cuh"

#define FORWARD 0   // writes O, and the delta rule's checkpoints
#define REPLAY 1    // writes the states
#define BACKWARD 2  // writes the states' gradients, and dZ or, without DELTA, dV

struct Arguments {
    TensorMap q, k, v, inverses, out, states;  // going backward, v is dO
    Batch batch;
    const float *gates, *skip;
    FourFloats* checkpoints;
    float scale;
    int slices;
};

struct Stage {
    static constexpr int KEY_TILES = PASS == REPLAY ? 1 : 2;
    static constexpr int LOADED = KEY_TILES * KEYS_BYTES + (1 + DELTA) * SQUARE_BYTES + GATES_BYTES;
    static constexpr int BYTES = LOADED + (PASS != REPLAY) * SQUARE_BYTES;
    u32 k, q = k + KEYS_BYTES, v = k + KEY_TILES * KEYS_BYTES, inverse = v + SQUARE_BYTES;
    Gates gates{inverse + DELTA * SQUARE_BYTES};
    u32 scores = k + LOADED;
};
struct Staging {
    static constexpr int BYTES = (PASS != REPLAY) * SQUARE_BYTES + (PASS != FORWARD) * KEYS_BYTES;
    u32 out, state = out + (PASS != REPLAY) * SQUARE_BYTES;
};
struct Shared {
    static constexpr u32 STAGING = SHARED_BASE + STAGES * Stage::BYTES, BARRIERS = STAGING + 2 * Staging::BYTES;
    static_assert(BARRIERS + 2 * Ring<STAGES>::BYTES <= SHARED_BASE + 232448);
    Ring<STAGES> loaded{BARRIERS}, scored{BARRIERS + Ring<STAGES>::BYTES};

    INLINE Stage stage() const { return {SHARED_BASE + loaded.stage * Stage::BYTES}; }
    static INLINE Staging staging(int step) { return {STAGING + step % 2 * Staging::BYTES}; }
};

struct Work {
    Sequence sequence;
    int head, slice, chunks;

    INLINE int chunk(int step) const { return PASS == BACKWARD ? chunks - 1 - step : step; }
};

INLINE void load(const Arguments& a, const Work& work, Shared shared) {
    const Batch& batch = a.batch;
    const int key_head = work.head / batch.group;
    ROLLED for (int step = 0; step < work.chunks; ++step, shared.loaded.advance()) {
        const Stage stage = shared.stage();
        const int chunk = work.chunk(step);
        const u32 full = shared.loaded.full();
        shared.loaded.wait_empty();
        arrive_expecting(full, Stage::LOADED);
        load_tile<CHUNK, KEYS>(stage.k, a.k, batch.corner(work.sequence, chunk, key_head), full);
        if (PASS != REPLAY) load_tile<CHUNK, KEYS>(stage.q, a.q, batch.corner(work.sequence, chunk, key_head), full);
        load_tile<CHUNK, 64>(stage.v, a.v, batch.corner(work.sequence, chunk, work.head), full, 64 * work.slice);
        if (DELTA) load_tile<CHUNK, 64>(stage.inverse, a.inverses, {0, work.head, work.sequence.slot + chunk}, full);
        load_gates(stage.gates.address, a.gates, batch.place(work.sequence, chunk, work.head), full);
    }
}

// A stage is released only after its P has been used, so this warpgroup releases nothing.
INLINE void score(const Arguments& a, const Work& work, Shared shared, int warp) {
    ROLLED for (int step = 0; step < work.chunks; ++step, shared.loaded.advance(), shared.scored.advance()) {
        const Stage stage = shared.stage();
        float scores[32];
        shared.loaded.wait_full();
        start_mma<KEYS, false>(scores, Operand<CHUNK, false>{stage.q}, Operand<CHUNK, false>{stage.k});
        finish_mma<0>(scores);
        decay_square<false>(scores, stage.gates);
        scale_rows(scores, a.scale, a.scale);
        store_rounded<CHUNK>(stage.scores + warp * WARP_BYTES, scores);
        fence_shared();
        arrive_as_warp(shared.scored.full());
    }
}

// The wait comes before the barrier, so that also tells every warp that the other staging buffer is free. The fence
// also completes the step's loads from its stage, before that is released.
INLINE void store(const Arguments& a, const Work& work, int step, int warp) {
    const Staging staging = Shared::staging(step);
    const int chunk = work.chunk(step), corner = 64 * work.slice;
    fence_shared();
    wait_stores_read();
    named_sync(1, 128);
    if (warp == 0 && lane() == 0) {
        if (PASS != REPLAY)
            store_tile<CHUNK, 64>(a.out, a.batch.corner(work.sequence, chunk, work.head), staging.out, corner);
        if (PASS != FORWARD)
            store_tile<64, KEYS>(a.states, {corner, work.head, work.sequence.slot + chunk}, staging.state);
    }
    commit_stores();
}

INLINE void scan_forward(const Arguments& a, const Work& work, Shared shared, int warp) {
    const float skip = a.skip ? a.skip[work.head] : 0;
    float state[KEYS / 2] = {};
    ROLLED for (int step = 0; step < work.chunks; ++step, shared.scored.advance()) {
        if (DELTA && step && step % SEGMENT == 0) {
            const u64 slice = a.batch.checkpoint(work.sequence, step, work.head) * a.slices + work.slice;
            FourFloats* to = a.checkpoints + checkpoint_offset(slice);
            UNROLL for (int i = 0; i < KEYS / 2; i += 4)
                to[32 * i] = {state[i], state[i + 1], state[i + 2], state[i + 3]};
        }
        const Stage stage = shared.stage();
        const Gates gates = stage.gates;
        Fragment<KEYS> rounded;
        rounded.round(state);
        float update[32], out[32];
        u32 values[16];
        shared.loaded.wait_full();
        decay_state(state, gates);
        if (DELTA) start_mma<KEYS, false>(update, rounded, Operand<CHUNK, false>{stage.k});
        if (PASS == FORWARD) start_mma<KEYS, false>(out, rounded, Operand<CHUNK, false>{stage.q});
        else store_fragment<64>(Shared::staging(step).state + warp * WARP_BYTES, rounded.pairs);
        load_transposed(values, stage.v, warp);
        if (DELTA) {
            finish_mma<1>(update);
            solve(update, values, gates, stage.inverse);
            finish_mma<1>(out);
        } else {
            widen_pairs(update, values);
            if (PASS == FORWARD) finish_mma<0>(out);
        }
        if (PASS == FORWARD) {
            UNROLL for (int i = 0; i < 32; ++i) {
                out[i] *= gates.column(SINCE_START, i) * a.scale;
                if (!DELTA) out[i] = fmaf(update[i], skip, out[i]);
            }
        }
        if (DELTA) finish_mma<0>(update);
        else UNROLL for (int i = 0; i < 32; ++i) update[i] *= gates.column(STRENGTH, i);
        if (PASS == FORWARD) {
            Fragment<CHUNK> written;
            written.round(update);
            shared.scored.wait_full();
            start_mma<CHUNK, true>(out, written, Operand<CHUNK, false>{stage.scores});
        }
        start_write(state, update, stage.k, [&](int i) { return gates.column(UNTIL_END, i); });
        if (PASS == FORWARD) {
            finish_mma<1>(out);
            store_transposed(Shared::staging(step).out, warp, out);
        }
        store(a, work, step, warp);
        finish_mma<0>(state);
        shared.loaded.release();
    }
}

INLINE void scan_backward(const Arguments& a, const Work& work, Shared shared, int warp) {
    const float skip = a.skip ? a.skip[work.head] : 0;
    float dstate[KEYS / 2] = {};
    ROLLED for (int step = 0; step < work.chunks; ++step, shared.scored.advance()) {
        const Stage stage = shared.stage();
        const Gates gates = stage.gates;
        Fragment<KEYS> rounded;
        rounded.round(dstate);
        float grad[32], widened[32];
        Fragment<CHUNK> upstream;
        shared.loaded.wait_full();
        load_transposed(upstream.pairs, stage.v, warp);
        decay_state(dstate, gates);
        start_mma<KEYS, false>(grad, rounded, Operand<CHUNK, false>{stage.k});
        store_fragment<64>(Shared::staging(step).state + warp * WARP_BYTES, rounded.pairs);
        finish_mma<0>(grad);
        UNROLL for (int i = 0; i < 32; ++i) grad[i] *= gates.column(UNTIL_END, i);
        shared.scored.wait_full();
        start_mma<CHUNK, true>(grad, upstream, Operand<CHUNK, true>{stage.scores});
        widen_pairs(widened, upstream.pairs);
        start_write(dstate, widened, stage.q, [&](int i) { return gates.column(SINCE_START, i) * a.scale; });
        finish_mma<1>(grad);
        if (DELTA) {
            Fragment<CHUNK> unsolved;
            unsolved.round(grad);
            start_mma<CHUNK, false>(grad, unsolved, Operand<CHUNK, true>{stage.inverse});
            finish_mma<0>(grad, dstate);
            start_write(dstate, grad, stage.k,
                        [&](int i) { return gates.column(SINCE_START, i) * -gates.column(STRENGTH, i); });
        } else {
            UNROLL for (int i = 0; i < 32; ++i) grad[i] = fmaf(grad[i], gates.column(STRENGTH, i), widened[i] * skip);
        }
        store_transposed(Shared::staging(step).out, warp, grad);
        store(a, work, step, warp);
        finish_mma<0>(dstate);
        shared.loaded.release();
    }
}

#if PASS == FORWARD
#define KERNEL recurrence_forward_hopper
#elif PASS == REPLAY
#define KERNEL recurrence_replay_hopper
#else
#define KERNEL recurrence_backward_hopper
#endif

extern "C" __global__ void __launch_bounds__(384, 1) KERNEL(const __grid_constant__ Arguments a) {
    static_assert(!(DELTA && PASS == REPLAY), "the delta rule's gradients replay their own segments");
    const int stream = blockIdx.x / a.slices;
    const Sequence sequence = a.batch.sequence<CHUNK>(stream / a.batch.heads);
    const Work work{sequence, stream % a.batch.heads, int(blockIdx.x % a.slices), count_chunks(sequence)};
    const Shared shared;
    if (threadIdx.x == 0) {
        check_shared_base();
        shared.loaded.init(1, 4);
        shared.scored.init(4, 1);
        fence_shared();
    }
    __syncthreads();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        give_up_registers<40>();
        if (threadIdx.x == 0) load(a, work, shared);
    } else if (warp < 8) {
        if (PASS != REPLAY) score(a, work, shared, warp % 4);
    } else {
        take_registers<256>();
        if (PASS == BACKWARD) scan_backward(a, work, shared, warp % 4);
        else scan_forward(a, work, shared, warp % 4);
        wait_stores<0>();
    }
}
