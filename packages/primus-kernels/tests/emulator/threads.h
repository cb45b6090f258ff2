// A grid of CUDA threads as coroutines on one CPU thread, and the built-in functions that the kernels call.
#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

using u32 = unsigned;
using u64 = unsigned long long;

struct Rendezvous { int arrived, round; };
struct Barrier { int arrivals, pending, bytes, phase; };
struct Block {
    static constexpr u32 FIRST = 1024, END = FIRST + 232448;
    alignas(16) char memory[END];
    Barrier barriers[END / 8];
    Rendezvous named[16], warps[16];
    u32 exchanged[16][32][4];
};
// Asynchronous operations take effect as late as they may: when they are waited for.
struct Groups {
    std::vector<std::function<void()>> open;
    std::deque<decltype(open)> committed;

    void commit() { committed.push_back(std::move(open)), open.clear(); }
    void wait(size_t pending) {
        for (; committed.size() > pending; committed.pop_front())
            for (auto& operation : committed.front()) operation();
    }
};
struct Index { u32 x; };
struct Thread { ucontext_t context; Index thread, block; Block* shared; Groups matmuls, stores; bool done; };

static Thread* self;
static ucontext_t scheduler;
static Index gridDim, blockDim;
static long events;
static const char* fault;
#define threadIdx (self->thread)
#define blockIdx (self->block)

static void yield() { swapcontext(&self->context, &scheduler); }
static void require(bool holds, const char* otherwise) {
    while (!holds) fault = otherwise, yield();
}
static void meet(Rendezvous& place, int threads, bool waits = true) {
    const int round = place.round;
    ++events;
    if (++place.arrived == threads) place = {0, round + 1};
    while (waits && place.round == round) yield();
}

static u32 lane() { return threadIdx.x % 32; }
static void __syncwarp() { meet(self->shared->warps[threadIdx.x / 32], 32); }
static void __syncthreads() { meet(self->shared->named[0], blockDim.x); }
static void __trap() { require(false, "a trap"); }
// Calls `read` with the words that each lane of the warp gives.
template <class Read> void exchange(const void* words, int count, Read read) {
    auto& lanes = self->shared->exchanged[threadIdx.x / 32];
    memcpy(lanes[lane()], words, 4 * count);
    __syncwarp();
    read(lanes);
    __syncwarp();
}
template <class T> T __shfl_sync(u32, T value, int from) {
    exchange(&value, sizeof value / 4, [&](auto& lanes) { memcpy(&value, lanes[from], sizeof value); });
    return value;
}
template <class T> T __shfl_xor_sync(u32 all, T value, int bits) { return __shfl_sync(all, value, lane() ^ bits); }
static bool __any_sync(u32, u32 vote) {
    exchange(&vote, 1, [&](auto& lanes) { for (auto& other : lanes) vote |= other[0]; });
    return vote;
}

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __fdividef(a, b) ((a) / (b))
#define __log2f log2f
#define rsqrtf(x) (1 / sqrtf(x))
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
static int atomicAdd(int* to, int value) { return (*to += value) - value; }
static float __int_as_float(u32 bits) { return reinterpret_cast<float&>(bits); }

// Returns what went wrong, or null. One warpgroup after another is held back, to shake out missing waits.
static const char* run_grid(u32 blocks, u32 threads, std::function<void()> kernel) {
    constexpr size_t STACK = 1 << 16;
    static std::function<void()> body;
    body = kernel, gridDim = {blocks}, blockDim = {threads}, fault = nullptr;
    std::vector<Block> shared(blocks);
    std::vector<Thread> all(blocks * threads);
    std::vector<char> stacks(all.size() * STACK);
    for (Block& block : shared) memset(block.memory, 0xff, Block::END);  // NaN
    for (u32 i = 0; i < all.size(); ++i) {
        Thread& each = all[i];
        each.thread = {i % threads}, each.block = {i / threads}, each.shared = &shared[i / threads];
        getcontext(&each.context);
        each.context.uc_stack.ss_sp = &stacks[i * STACK], each.context.uc_stack.ss_size = STACK;
        each.context.uc_link = &scheduler;
        makecontext(&each.context, [] { body(), self->done = true, ++events; }, 0);
    }
    for (int idle = 0; !fault && idle < 4;) {
        const long before = events;
        const u32 held = rand() % (all.size() / 128);
        bool running = false;
        for (int rounds = 1 + rand() % 40; rounds >= 0; --rounds)
            for (u32 i = 0; i < all.size(); ++i) {
                running |= !all[i].done;
                if (!all[i].done && (i / 128 != held || !rounds))
                    self = &all[i], swapcontext(&scheduler, &self->context);
            }
        if (!running) return nullptr;
        idle = events == before ? idle + 1 : 0;
    }
    return fault ? fault : "a deadlock";
}
