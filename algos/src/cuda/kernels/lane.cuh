// How ranks keep in step. Block b of every rank forms a lane, which works on its own share of the
// data and never waits for another lane. In a block, thread p does all the talking with rank p.
#pragma once
#include "combine.cuh"

constexpr u32 SPINS_BETWEEN_CHECKS = 64;
// How long a rank that gave up waits for peers that may still be using its buffers.
constexpr u64 DRAIN_NS = 2000000000;

// A block's state, in shared memory.
struct Lane {
    Transfer transfer;
    u64 input[MAX_RANKS], output[MAX_RANKS];  // Every rank's buffers, from its hello.
    u64 step[MAX_RANKS];                      // Signals so far; a copy for each talking thread.
    u64 op;                                   // Counted from 1.
    u64 log_entry;
    u32 parity;
    bool failed;
};

DEVICE Window& own_window(const Params& p) { return *p.window[p.rank]; }
DEVICE Mailbox& mail_from(const Params& p, u32 peer) { return own_window(p).mail[blockIdx.x][peer]; }
DEVICE Mailbox& mail_to(const Params& p, u32 peer) { return p.window[peer]->mail[blockIdx.x][p.rank]; }
DEVICE bool is_peer(const Params& p, u32 rank) { return rank < p.size && rank != p.rank; }

DEVICE void stamp(const Params& p, const Lane& lane, Stamp which) {
    if (p.report.rings && blockIdx.x == 0 && threadIdx.x == 0) log_stamp(p.report, lane.log_entry, which);
}

// Fails the op. The host hears of the first cause only.
DEVICE void fault(const Params& p, Cause cause, u32 peer, Signature theirs = {}) {
    if (fetch_add(&own_window(p).faults, 1) != 0) return;
    p.status->cause = cause;
    p.status->peer = peer;
    p.status->ours = p.signature;
    p.status->theirs = theirs;
}

// A peer that gave up in a later op has done its part in this one.
DEVICE bool has_left(const Params& p, const Lane& lane, u32 peer) {
    u64 op = load_relaxed(&mail_from(p, peer).left);
    return op != 0 && op <= lane.op;
}

// Waits for a peer's signal. Returns false if it will never come, or is no longer wanted.
DEVICE_CALL bool await_signal(const Params& p, const Lane& lane, u32 peer) {
    const u64* flag = &mail_from(p, peer).flag;
    u64 wanted = 2 * lane.step[peer];
    for (bool told_host = false;; told_host = true) {
#pragma unroll 1
        for (u32 spin = 0; spin < SPINS_BETWEEN_CHECKS; spin++) {
            if (load_acquire(flag) >= wanted) {
                if (told_host) store_relaxed(&p.status->waiting[peer], 0);
                return true;
            }
            relax();
        }
        // The rest crosses PCIe, so a short wait never gets here.
        store_relaxed(&p.status->waiting[peer], lane.op);
        u64 stop = load_acquire(&p.status->stop);
        // A peer may have signalled just before it went.
        if (load_acquire(flag) >= wanted) continue;
        if (stop >> peer & 1) fault(p, PEER_GONE, peer);
        if (stop & STOP_ABORT) fault(p, ABORTED, peer);
#pragma unroll 1
        for (u32 other = 0; other < p.size; other++) {
            if (has_left(p, lane, other)) fault(p, PEER_LEFT, other);
        }
        if (load_relaxed(&own_window(p).faults) != 0) return false;
    }
}

// Signals the ranks in `to`, then waits for those in `from`. The block's writes up to its last
// __syncthreads() are visible to whoever sees the signal. Returns the same to every thread.
DEVICE bool exchange(const Params& p, Lane& lane, u32 to, u32 from) {
    u32 peer = threadIdx.x;
    bool ok = true;
    if (peer < p.size) lane.step[peer]++;
    if (is_peer(p, peer)) {
        if (to >> peer & 1) store_release(&mail_to(p, peer).flag, 2 * lane.step[peer]);
        if (from >> peer & 1) ok = await_signal(p, lane, peer);
    }
    return !__syncthreads_or(!ok);
}

DEVICE bool barrier(const Params& p, Lane& lane) { return exchange(p, lane, ~0u, ~0u); }

// The barrier that opens every op: ranks compare their calls and learn each other's buffers.
// `borrows` says that this rank will touch its peers' buffers until its next signal to them.
DEVICE bool greet(const Params& p, Lane& lane, bool borrows) {
    u32 peer = threadIdx.x;
    bool ok = true;
    stamp(p, lane, CTRL_START);
    if (peer < p.size) {
        lane.step[peer]++;
        lane.input[peer] = p.input[peer];
        lane.output[peer] = p.output[peer];
    }
    if (is_peer(p, peer)) {
        mail_to(p, peer).hello[lane.parity] = {p.signature, p.input[peer], p.output[peer]};
        store_release(&mail_to(p, peer).flag, 2 * lane.step[peer] + borrows);
        // With the fence in `give_up`: either we see that the peer left, or it sees us borrowing.
        if (borrows) fence_system();
        ok = await_signal(p, lane, peer);
        if (ok) {
            Hello hello = mail_from(p, peer).hello[lane.parity];
            bool left = has_left(p, lane, peer);
            bool agrees = hello.signature.call == p.signature.call && hello.signature.count == p.signature.count;
            lane.input[peer] = hello.input;
            lane.output[peer] = hello.output;
            ok = agrees && !left;
            if (!ok) fault(p, agrees ? PEER_LEFT : MISMATCH, peer, hello.signature);
        }
    }
    ok = !__syncthreads_or(!ok);
    if (ok) stamp(p, lane, CTRL_END);
    return ok;
}

// Tells the peers that this lane has failed, and waits until none can touch this rank's buffers,
// which the caller is about to get back.
DEVICE void give_up(const Params& p, const Lane& lane) {
    u32 peer = threadIdx.x;
    if (is_peer(p, peer)) {
        store_release(&mail_to(p, peer).left, lane.op);
        fence_system();
        const Mailbox& mail = mail_from(p, peer);
        u64 since = gpu_clock_ns();
        while (load_acquire(&mail.flag) % 2 == 1 && load_acquire(&mail.left) == 0) {
            if (load_relaxed(&p.status->stop) >> peer & 1 || gpu_clock_ns() - since > DRAIN_NS) break;
            relax();
        }
    }
    __syncthreads();
}

DEVICE void enter(const Params& p, Lane& lane) {
    Window& window = own_window(p);
    if (threadIdx.x < p.size) lane.step[threadIdx.x] = window.lane[blockIdx.x].step;
    if (threadIdx.x == 0) {
        lane.op = window.ops + 1;
        u64 ops = window.lane[blockIdx.x].ops;
        lane.parity = ops % 2;
        lane.failed = load_relaxed(&window.faults) != 0;
        // The host orders its own launches, but cannot order a graph's replay with them.
        if (fetch_add(&window.lane[blockIdx.x].entered, 1) != ops) {
            fault(p, OVERLAP, p.rank);
            lane.failed = true;
        }
        if (p.report.rings && blockIdx.x == 0) lane.log_entry = log_open(p.report);
    }
    __syncthreads();
}

// Run by one thread of each block, after the block's last __syncthreads(). The last one reports.
DEVICE void leave(const Params& p, const Lane& lane) {
    Window& window = own_window(p);
    window.lane[blockIdx.x].ops++;
    window.lane[blockIdx.x].step = lane.step[0];
    if (fetch_add_acq_rel(&window.lanes_done, 1) + 1 < gridDim.x) return;
    window.lanes_done = 0;
    if (load_relaxed(&window.faults) == 0) {
        if (p.report.rings) log_close(p.report);
        window.ops = lane.op;
        if (p.ticket != 0) store_release(&p.status->finished, p.ticket);
        return;
    }
    // Peers may be waiting in lanes that did not fail here, or that this launch does not have.
#pragma unroll 1
    for (u32 i = 0; i < p.size * MAX_LANES; i++) {
        u32 peer = i / MAX_LANES;
        if (peer != p.rank) store_relaxed(&p.window[peer]->mail[i % MAX_LANES][p.rank].left, lane.op);
    }
    p.status->op = lane.op;
    store_release(&p.status->stopped, 1);
}
