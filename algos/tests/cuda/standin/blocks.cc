// Runs a grid. A block's fibers take turns in a shuffled order, so a missing barrier shows.
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "device.h"
#include "driver.h"

thread_local Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

constexpr size_t STACK_BYTES = 32 << 10;

enum State { RUNNABLE, AT_BARRIER, EXITED };

struct Block {
    Context* context;
    const Job* body;
    ucontext_t scheduler;
    std::vector<ucontext_t> fibers;
    std::vector<State> states;
    bool votes, outcome, waited;
    std::vector<Range> reachable;
};
static thread_local Block* block;

static void suspend() { swapcontext(&block->fibers[threadIdx.x], &block->scheduler); }

void yield() {
    block->waited = true;
    suspend();
}

bool sync_threads(bool vote) {
    block->votes |= vote;
    block->states[threadIdx.x] = AT_BARRIER;
    suspend();
    return block->outcome;
}

[[noreturn]] static void die(const char* what, uint64_t address) {
    fprintf(stderr, "stand-in driver: %s (%#llx) in block %u, thread %u\n", what, u64(address), blockIdx.x, threadIdx.x);
    abort();
}

void check_access(uint64_t address, size_t bytes) {
    if (address % bytes != 0) die("misaligned address", address);
    for (Range range : block->reachable) {
        if (address >= range.begin && address + bytes <= range.end) return;
    }
    Range range = reachable_range(block->context, address);
    if (address + bytes > range.end) die("illegal address", address);
    block->reachable.push_back(range);
}

static void run_fiber() {
    (*block->body)();
    block->states[threadIdx.x] = EXITED;
}

static void run_block(Context* context, unsigned index, unsigned blocks, unsigned threads, const Job& body) {
    Block self{context, &body, {}, std::vector<ucontext_t>(threads), std::vector<State>(threads)};
    block = &self;
    blockIdx = {index, 0, 0}, blockDim = {threads, 1, 1}, gridDim = {blocks, 1, 1};
    static thread_local std::unique_ptr<char[]> stacks;
    static thread_local unsigned stack_count;
    if (stack_count < threads) stacks.reset(new char[(stack_count = threads) * STACK_BYTES]);
    for (unsigned t = 0; t < threads; t++) {
        getcontext(&self.fibers[t]);
        self.fibers[t].uc_stack = {&stacks[t * STACK_BYTES], 0, STACK_BYTES};
        self.fibers[t].uc_link = &self.scheduler;
        makecontext(&self.fibers[t], run_fiber, 0);
    }
    std::vector<unsigned> order(threads);
    std::iota(order.begin(), order.end(), 0);
    std::minstd_rand random(gpu_now());
    auto in_state = [&](State state) { return unsigned(std::count(self.states.begin(), self.states.end(), state)); };
    while (in_state(EXITED) < threads && !context->sticky_error) {
        std::shuffle(order.begin(), order.end(), random);
        self.waited = false;
        for (unsigned t : order) {
            threadIdx = {t, 0, 0};
            if (self.states[t] == RUNNABLE) swapcontext(&self.scheduler, &self.fibers[t]);
        }
        if (self.waited) {
            usleep(50);
        } else if (in_state(AT_BARRIER) > 0) {
            if (in_state(EXITED) > 0) die("a barrier that some threads never reach", 0);
            self.outcome = self.votes;
            self.votes = false;
            std::fill(self.states.begin(), self.states.end(), RUNNABLE);
        }
    }
    context->resident_blocks--;
}

void run_grid(Context* context, unsigned blocks, unsigned threads, const Job& body) {
    std::vector<std::thread> others;
    for (unsigned index = 0; index < blocks; index++) {
        while (context->resident_blocks++ >= MULTIPROCESSORS) context->resident_blocks--, usleep(100);
        if (index + 1 == blocks) run_block(context, index, blocks, threads, body);
        else others.emplace_back(run_block, context, index, blocks, threads, std::cref(body));
    }
    for (std::thread& other : others) other.join();
}

}  // namespace standin
