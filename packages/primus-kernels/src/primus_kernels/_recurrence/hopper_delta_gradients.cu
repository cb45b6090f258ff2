// The gradients of the delta rule's inputs on Hopper.
//
// A block takes one segment of one head, and 128 of its value columns. It replays the scan from the segment's
// checkpoint, so neither the states nor U reach memory. Each of two warpgroups first advances 64 value columns of the
// state, then works out dP or M, and then 64 key columns of dQ and dK.
#include "hopper_chunk.cuh"

static_assert(KEYS == 128);
constexpr int TILE_BYTES = 2 * SQUARE_BYTES, STATE_BYTES = 4 * SQUARE_BYTES;

struct Arguments {
    TensorMap q, k, v, dout, dz, inverses, dstates, dq, dk, dv;
    Batch batch;
    const float* gates;
    const FourFloats* checkpoints;
    float* shares;
    float scale;
    int slices;  // of 64 value columns
};

// Only the keys are used from a chunk's start to its end. Each other buffer is loaded again while it is idle.
struct Shared {
    u32 k = SHARED_BASE, q = k + 2 * TILE_BYTES, v = q + TILE_BYTES, inverse = v + TILE_BYTES;
    u32 dout = inverse + SQUARE_BYTES, dz = dout + TILE_BYTES, dstate = dz + TILE_BYTES, state = dstate + STATE_BYTES;
    // m is -M times the mantissa of beta, and m_beta is -M times beta.
    u32 u = state + STATE_BYTES, dp = u + TILE_BYTES, m = dp + SQUARE_BYTES, m_beta = m + SQUARE_BYTES;
    u32 staging = m_beta + SQUARE_BYTES, gates = staging + 8 * WARP_BYTES;
    Ring<2> keys{gates + 2 * GATES_BYTES};
    Ring<1> values{keys.barriers + 32}, upstream{keys.barriers + 48}, dstates{keys.barriers + 64};
    Ring<1> queries{keys.barriers + 80};
};

struct Work {
    Sequence sequence;
    int head, part, parts, first, end;
};

template <int SIZE> INLINE u32 refill(Ring<SIZE>& ring, int bytes) {
    const u32 full = ring.full();
    ring.wait_empty();
    arrive_expecting(full, bytes);
    ring.advance();
    return full;
}

INLINE void load(const Arguments& a, const Work& work, Shared shared) {
    const Batch& batch = a.batch;
    const int key_head = work.head / batch.group, column = 128 * work.part;
    ROLLED for (int chunk = work.first; chunk < work.end; ++chunk) {
        const Corner keys = batch.corner(work.sequence, chunk, key_head);
        const Corner values = batch.corner(work.sequence, chunk, work.head);
        const int stage = shared.keys.stage, slot = work.sequence.slot + chunk;
        u32 full = refill(shared.keys, TILE_BYTES + GATES_BYTES);
        load_tile<CHUNK, KEYS>(shared.k + stage * TILE_BYTES, a.k, keys, full);
        load_gates(shared.gates + stage * GATES_BYTES, a.gates, batch.place(work.sequence, chunk, work.head), full);
        full = refill(shared.values, TILE_BYTES + SQUARE_BYTES);
        load_tile<CHUNK, 128>(shared.v, a.v, values, full, column);
        load_tile<CHUNK, 64>(shared.inverse, a.inverses, {0, work.head, slot}, full);
        full = refill(shared.upstream, 2 * TILE_BYTES);
        load_tile<CHUNK, 128>(shared.dout, a.dout, values, full, column);
        load_tile<CHUNK, 128>(shared.dz, a.dz, values, full, column);
        load_tile<128, KEYS>(shared.dstate, a.dstates, {column, work.head, slot}, refill(shared.dstates, STATE_BYTES));
        load_tile<CHUNK, KEYS>(shared.q, a.q, keys, refill(shared.queries, TILE_BYTES));
    }
}

INLINE void differentiate(const Arguments& a, const Work& work, Shared shared, int side, int warp) {
    using Columns = Operand<CHUNK, false>;
    using Rows = Operand<CHUNK, true>;
    using ValueRows = Operand<128, true>;
    const Batch& batch = a.batch;
    const int slice = 2 * work.part + side;
    // This warpgroup's panel of a tile by token, and this warp's rows of it. Those are also its rows of a state.
    const u32 panel = side * SQUARE_BYTES, own = panel + warp * WARP_BYTES;

    float state[KEYS / 2] = {};
    if (work.first && slice < a.slices) {
        const u64 index = batch.checkpoint(work.sequence, work.first, work.head) * a.slices + slice;
        const FourFloats* from = a.checkpoints + checkpoint_offset(index);
        UNROLL for (int i = 0; i < KEYS / 2; i += 4) {
            const FourFloats four = from[32 * i];
            UNROLL for (int j = 0; j < 4; ++j) state[i + j] = four.values[j];
        }
    }
    ROLLED for (int chunk = work.first; chunk < work.end; ++chunk) {
        const auto store = [&](const TensorMap& map, int head, int column, const float (&values)[32]) {
            wait_stores_read();
            __syncwarp();
            store_rounded<16>(shared.staging + own, values);
            fence_shared();
            __syncwarp();
            if (lane() == 0)
                store_box(map, column, batch.corner(work.sequence, chunk, head, 16 * warp), shared.staging + own);
            commit_stores();
        };
        const u32 k = shared.k + shared.keys.stage * TILE_BYTES;
        const Gates gates{shared.gates + shared.keys.stage * GATES_BYTES};
        {
            Fragment<KEYS> rounded;
            rounded.round(state);
            float update[32];
            u32 values[16];
            shared.keys.wait_full();
            decay_state(state, gates);
            start_mma<KEYS, false>(update, rounded, Columns{k});
            shared.values.wait_full();
            load_transposed(values, shared.v + panel, warp);
            finish_mma<0>(update);
            solve(update, values, gates, shared.inverse);
            named_sync(1, 256);  // the other warpgroup is done with the last chunk
            store_fragment<128>(shared.state + own, rounded.pairs);
            finish_mma<0>(update);
            store_rounded<128>(shared.u + own, update);
            fence_shared();
            start_write(state, update, k, [&](int i) { return gates.column(UNTIL_END, i); });
        }
        named_sync(1, 256);

        float square[32], dqueries[32], dreads[32], dkeys[32];
        shared.upstream.wait_full();
        start_mma<128, false>(square, Columns{side ? shared.dz : shared.dout}, ValueRows{shared.u});
        TwoFloats dstrength;
        {
            u32 pairs[16];
            float dvalues[32];
            load_fragment<CHUNK>(pairs, shared.dz + own);
            widen_pairs(dvalues, pairs);
            dstrength = dot_rows(dvalues, shared.v + own);
            scale_rows(dvalues, gates.row(STRENGTH, 0), gates.row(STRENGTH, 1));
            store(a.dv, work.head, 64 * slice, dvalues);
            release_after_loads(shared.values);
        }
        finish_mma<0>(square, state);
        start_mma<128, false>(dqueries, Columns{shared.dout}, ValueRows{shared.state + 2 * panel});
        start_mma<128, false>(dreads, Columns{shared.dz}, ValueRows{shared.state + 2 * panel});
        const Strength strength[2] = {{gates, 0}, {gates, 1}};
        decay_square<false>(square, gates, side);
        scale_rows(square, side ? -strength[0].mantissa : a.scale, side ? -strength[1].mantissa : a.scale);
        store_rounded<CHUNK>(shared.dp + own, square);
        if (side) {
            scale_rows(square, strength[0].power, strength[1].power);
            store_rounded<CHUNK>(shared.m_beta + warp * WARP_BYTES, square);
        }
        fence_shared();
        finish_mma<0>(dqueries, dreads);
        release_after_loads(shared.upstream);
        const float since[2] = {gates.row(SINCE_START, 0), gates.row(SINCE_START, 1)};
        scale_rows(dqueries, since[0] * a.scale, since[1] * a.scale);
        scale_rows(dreads, -since[0] * strength[0].mantissa, -since[1] * strength[1].mantissa);
        named_sync(1, 256);

        shared.dstates.wait_full();
        start_mma<128, false>(dkeys, ValueRows{shared.u}, ValueRows{shared.dstate + 2 * panel});
        start_mma<CHUNK, true>(dqueries, Columns{shared.dp}, Rows{k + panel});
        start_mma<CHUNK, true>(dreads, Columns{shared.m}, Rows{k + panel});
        const float kept = dot_tiles<STATE_BYTES>(shared.state, shared.dstate) * gates.decay();
        finish_mma<0>(dkeys, dqueries, dreads);
        release_after_loads(shared.dstates);
        scale_rows(dkeys, gates.row(UNTIL_END, 0), gates.row(UNTIL_END, 1));
        const TwoFloats written = dot_rows(dkeys, k + own);
        shared.queries.wait_full();
        start_mma<CHUNK, true>(dkeys, Rows{shared.dp}, Rows{shared.q + panel});
        start_mma<CHUNK, true>(dkeys, Rows{shared.m_beta}, Rows{k + panel});
        const TwoFloats queried = dot_rows(dqueries, shared.q + own);
        const int partial = work.head * work.parts + work.part;
        store(a.dq, partial, 64 * side, dqueries);
        const TwoFloats read = dot_rows(dreads, k + own);
        finish_mma<0>(dkeys);
        release_after_loads(shared.queries);
        const TwoFloats keyed = dot_rows(dkeys, k + own);
        UNROLL for (int i = 0; i < 32; ++i) dkeys[i] = fmaf(dreads[i], strength[fragment_half(i)].power, dkeys[i]);
        store(a.dk, partial, 64 * side, dkeys);
        release_after_loads(shared.keys);
        UNROLL for (int half = 0; half < 2; ++half)
            store_shares(a.shares, batch.place(work.sequence, chunk, work.head) * (2 * work.parts) + slice, half,
                         queried.values[half] + read.values[half] * strength[half].power - keyed.values[half],
                         written.values[half] + (half ? 0 : kept),
                         dstrength.values[half] + read.values[half] * reciprocal_approx(strength[half].mantissa));
    }
    wait_stores<0>();
}

extern "C" __global__ void __launch_bounds__(384, 1)
recurrence_delta_gradients_hopper(const __grid_constant__ Arguments a) {
    const Batch& batch = a.batch;
    const int parts = (a.slices + 1) / 2, stream = blockIdx.x / parts, segment = stream / batch.heads;
    const int index = batch.owner<SEGMENT * CHUNK>(segment);
    const Sequence sequence = batch.sequence<CHUNK>(index);
    const int first = (segment - batch.sequence<SEGMENT * CHUNK>(index).slot) * SEGMENT;
    const Work work{sequence, stream % batch.heads, int(blockIdx.x % parts), parts, first,
                    min(first + SEGMENT, count_chunks(sequence))};
    if (work.first >= work.end) return;
    const Shared shared;
    if (threadIdx.x == 0) {
        check_shared_base();
        shared.keys.init(1, 8), shared.values.init(1, 8), shared.upstream.init(1, 8);
        shared.dstates.init(1, 8), shared.queries.init(1, 8);
        fence_shared();
    }
    __syncthreads();
    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        give_up_registers<24>();
        if (threadIdx.x == 0) load(a, work, shared);
    } else {
        take_registers<240>();
        differentiate(a, work, shared, warp / 4 - 1, warp % 4);
    }
}
