// The experts' weight gradients in 16 bits, summed over the rows of several micro-batches.
#include "hopper_weight_grad.cuh"

constexpr int STEP_BYTES = 64 * ROW_BYTES;

struct MicroBatch {
    TensorMap dy, x;  // these end where an expert's rows do
    Routing routing;
};

struct Arguments {
    Gradient gradient;
    MicroBatch batches[MICRO_BATCHES];
    int count;

    // Without ACCUMULATE, an idle expert's gradient is one step of zeros.
    INLINE int steps(int expert) const {
        u32 total = 0;
        ROLLED for (int batch = 0; batch < count; ++batch) {
            const Routing& routing = batches[batch].routing;
            const int first = routing.first(expert);
            total += u32(routing.end(expert, first) - first + 63) / 64;
        }
        return max(total, u32(!ACCUMULATE));
    }
};

// Walks through one expert's rows, 64 at a time.
struct Step {
    int batch = -1, row = 0, end = 0;

    INLINE Gather<64> advance(const Arguments& a, int expert) {
        for (row += 64; row >= end && batch + 1 < a.count;) {
            const Routing& routing = a.batches[++batch].routing;
            row = routing.first(expert), end = routing.end(expert, row);
        }
        return Gather<64>(a.batches[batch].routing.tokens, row, GATHER ? end : 0);
    }
};

// Each of the BLOCKS that share an operand loads its part of the panels for all.
template <int WIDTH, int BLOCKS> INLINE void load_part(u32 to, const TensorMap& map, Corner at, u32 barrier, int column) {
    const int skipped = blockIdx.x % BLOCKS * (WIDTH / BLOCKS);
    load_tile<64, WIDTH / BLOCKS, BLOCKS>(to + skipped / 64 * STEP_BYTES, map, at, barrier, column + skipped);
}

INLINE void load(const Arguments& a, u32 base) {
    Ring<STAGES> ring{base + RING};
    Tiles tiles;
    for (Tile tile; tiles.claim(a, tile);) {
        Step step;
        Gather<64> following = step.advance(a, tile.expert);
        ROLLED for (int left_over = tile.steps(); left_over; --left_over) {
            const MicroBatch& batch = a.batches[step.batch];
            const Corner at{FAR - step.end + step.row, 0, step.end};
            const Gather<64> gather = following;
            following = step.advance(a, tile.expert);
            const u32 left = base + ring.stage * STAGE_BYTES, right = left + HALF_BYTES, full = ring.full();
            ring.wait_empty();
            if (threadIdx.x == 0) {
                arrive_expecting(full, STAGE_BYTES - GATHER * HALF_BYTES);
                if (GATHER != GATHERS_DY) load_part<128, SHARES_DY ? CLUSTER : 1>(left, batch.dy, at, full, tile.output);
                if (GATHER != GATHERS_X) load_part<256, CLUSTER>(right, batch.x, at, full, tile.input);
            }
            if (GATHER == GATHERS_DY) gather.copy<2, OUTPUTS>(left, batch.routing, tile.output, full);
            if (GATHER == GATHERS_X) gather.copy<4, INPUTS>(right, batch.routing, tile.input, full);
            ring.advance();
        }
    }
}

GEMM_KERNEL weight_grad_hopper(const __grid_constant__ Arguments a) {
    run_roles<56>([&](u32 base) { load(a, base); }, [&](u32 base, int warp) {
        Epilogue<false, 5> epilogue{{base + STAGING + warp * 2 * PANEL_BYTES}, a.gradient};
        multiply<Tiles, Operand<64, true>, Operand<64, true>, true>(a, epilogue, base, warp);
    });
}
