// Where the backward pass of wide heads leaves dS for the kernel that multiplies it by K.
//
// A tile is 64 keys by 64 queries of one head, as WGMMA reads it from shared memory. Only the tiles that the mask
// leaves are there: a sequence's n-th tile of queries has room for min(n + lead, band). Packed sequences start
// `mean` tiles apart for each tile of queries between them, which is what the longest one needs.
#pragma once
#include "hopper_schedule.cuh"

constexpr int SCORES_BYTES = 64 * ROW_BYTES;

struct StoredScores {
    char* tiles;  // by stream of this launch, tile of queries, head and tile of keys
    int lead, band, mean, stream_tiles;

    // The first and the last tile of keys that a tile of queries sees.
    static INLINE int low(const Schedule& s, int tile) { return u32(max(64 * tile + s.shift - s.window + 1, 0)) / 64; }
    static INLINE int high(const Schedule& s, const Work& work, int tile) {
        return u32(min(64 * tile + 63, work.length - 1) + s.shift) / 64;
    }
    // The tile of the keys numbered `low`. `head` counts within the group.
    INLINE char* start(const Schedule& s, const Work& work, u32 stream, int tile, int head) const {
        const int earlier = s.cu_seqlens ? (u32(work.first) / 64 + work.sequence) * mean : 0;
        const int growing = min(tile, band - lead);
        const int before = earlier + growing * lead + (growing * (growing - 1) >> 1) + (tile - growing) * band;
        return tiles + u64((stream * stream_tiles + before) * GROUP + head * min(tile + lead, band)) * SCORES_BYTES;
    }
};

// A lane stores its eight values of 32 queries side by side. This is the query in a place of a tile's row.
INLINE u32 query_at(u32 place) { return place & 33 | place >> 2 & 6 | place << 2 & 24; }

// `pairs` is a warp's 16 keys of dS'.
INLINE void store_scores(char* tile, int warp, const u32 (&pairs)[16]) {
    const u32 own = lane(), row = own / 4;
    tile += (16 * warp + row) * ROW_BYTES;
    UNROLL for (int i = 0; i < 4; ++i) {
        const u32* from = pairs + i / 2 * 8 + i % 2;
        store_streaming(tile + i % 2 * 8 * ROW_BYTES + (i / 2 * 4 + own % 4 ^ row) * 16, from[0], from[2], from[4], from[6]);
    }
}
