// The collectives. They are one kernel, so that there is one occupancy to size grids by, and
// nothing is left for the driver to load lazily while another rank's kernel waits.
//
// Direct algorithms use the peers' own buffers where every rank can address all of them. Otherwise,
// and in rings, data passes in chunks through slabs: one for each lane, behind each rank's window.
#include "lane.cuh"

// Slices start on a cache line.
constexpr u32 SLICE_ALIGN = 128;

DEVICE u64 smaller(u64 a, u64 b) { return a < b ? a : b; }

// A range of elements.
struct Span {
    u64 first, count;

    DEVICE Span part(u64 offset, u64 most) const {
        offset = smaller(offset, count);
        return {first + offset, smaller(most, count - offset)};
    }
};

// What this lane handles of an op's `count` elements.
DEVICE Span lane_span(const Params& p) {
    return Span{0, p.signature.count}.part(blockIdx.x * p.lane_count, p.lane_count);
}

// One of `size` nearly equal parts. The last ones may be empty.
DEVICE Span slice(const Params& p, Span whole, u32 index) {
    u64 each = ((whole.count + p.size - 1) / p.size + SLICE_ALIGN - 1) / SLICE_ALIGN * SLICE_ALIGN;
    return whole.part(index * each, each);
}

DEVICE u64 slab(const Params& p, u32 rank) { return u64(p.window[rank] + 1) + u64(blockIdx.x) * p.slab_bytes; }

// The elements of `bytes` each that fit in one of a slab's `slots` equal parts.
DEVICE u32 slot_count(const Params& p, u32 slots, u32 bytes) {
    return p.slab_bytes / slots / bytes / SLICE_ALIGN * SLICE_ALIGN;
}

DEVICE u64 own_input(const Params& p, u64 index) { return p.input[p.rank] + index * p.type_bytes; }
DEVICE u64 own_output(const Params& p, u64 index) { return p.output[p.rank] + index * p.type_bytes; }

// Describes a transfer to the block. `from` and `to` give the address of the nth source and target.
template <class From, class To>
DEVICE void plan(const Params& p, Lane& lane, u64 count, u32 sources, From from, u32 targets, To to, bool completes) {
    Transfer& t = lane.transfer;
    if (threadIdx.x < sources) t.from[threadIdx.x] = from(threadIdx.x);
    if (threadIdx.x < targets) t.to[threadIdx.x] = to(threadIdx.x);
    if (threadIdx.x == 0) {
        t.count = count;
        t.sources = sources;
        t.targets = targets;
        t.reduction = p.reduction;
        t.divisor = completes && p.reduction == AVG ? p.size : 1;
    }
    __syncthreads();
}

template <class To> DEVICE void copy_to_many(const Params& p, Lane& lane, u64 count, u64 from, u32 targets, To to) {
    plan(p, lane, count * p.type_bytes, 1, [=](u32) { return from; }, targets, to, false);
    copy(lane.transfer);
    __syncthreads();
}

DEVICE void copy_to(const Params& p, Lane& lane, u64 count, u64 from, u64 to) {
    copy_to_many(p, lane, count, from, 1, [=](u32) { return to; });
}

// Reduces one source for each rank.
template <class From, class To> DEVICE void reduce_ranks(const Params& p, Lane& lane, u64 count, From from, u32 targets, To to) {
    plan(p, lane, count, p.size, from, targets, to, true);
    reduce(lane.transfer, p.type);
    __syncthreads();
}

// Ranks write to their peers starting from different ones, to spread the load over the links.
DEVICE u32 nth_after(const Params& p, u32 n) { return (p.rank + n) % p.size; }

// Whether the op can use every rank's own buffers. A rank offers its own to all its peers or to
// none, so all ranks get the same answer.
DEVICE bool all_reachable(const Params& p, const Lane& lane) {
    bool reachable = p.input[nth_after(p, 1)] != 0;
#pragma unroll 1
    for (u32 rank = 0; rank < p.size; rank++) reachable &= lane.input[rank] != 0;
    return reachable;
}

// Each rank pushes its input to the others along with its hello, so one barrier is enough.
DEVICE bool allreduce_one_shot(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    u64 input = own_input(p, span.first);
    auto inbox = [&](u32 owner, u32 sender) { return u64(p.window[owner]->inbox[blockIdx.x][lane.parity][sender]); };
    stamp(p, lane, PUSH_START);
    copy_to_many(p, lane, span.count, input, p.size - 1, [&](u32 n) { return inbox(nth_after(p, n + 1), p.rank); });
    stamp(p, lane, PUSH_END);
    if (!greet(p, lane, false)) return false;
    stamp(p, lane, DATA_START);
    reduce_ranks(p, lane, span.count, [&](u32 rank) { return rank == p.rank ? input : inbox(p.rank, rank); },
                 1, [&](u32) { return own_output(p, span.first); });
    return true;
}

// Each rank reduces one slice and writes it to every output, so each byte is read and written once.
DEVICE void allreduce_two_shot(const Params& p, Lane& lane) {
    Span mine = slice(p, lane_span(p), p.rank);
    u64 offset = mine.first * p.type_bytes;
    reduce_ranks(p, lane, mine.count, [&](u32 rank) { return lane.input[rank] + offset; },
                 p.size, [&](u32 n) { return lane.output[nth_after(p, n)] + offset; });
}

DEVICE bool allreduce_staged(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    u32 most = slot_count(p, 1, p.type_bytes);
    for (u64 done = 0; done < span.count; done += most) {
        Span chunk = span.part(done, most);
        copy_to(p, lane, chunk.count, own_input(p, chunk.first), slab(p, p.rank));
        if (!barrier(p, lane)) return false;
        Span mine = slice(p, Span{0, chunk.count}, p.rank);
        u64 offset = mine.first * p.type_bytes;
        reduce_ranks(p, lane, mine.count, [&](u32 rank) { return slab(p, rank) + offset; },
                     p.size, [&](u32 n) { return slab(p, nth_after(p, n)) + offset; });
        if (!barrier(p, lane)) return false;
        copy_to(p, lane, chunk.count, slab(p, p.rank), own_output(p, chunk.first));
    }
    return true;
}

DEVICE void allgather_direct(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    u64 offset = (p.rank * p.signature.count + span.first) * p.type_bytes;
    copy_to_many(p, lane, span.count, own_input(p, span.first), p.size,
                 [&](u32 n) { return lane.output[nth_after(p, n)] + offset; });
}

// A broadcast is a gather from the root alone.
DEVICE bool gather_staged(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    u32 most = slot_count(p, 1, p.type_bytes);
    bool from_all = p.program != BROADCAST;
    for (u64 done = 0; done < span.count; done += most) {
        Span chunk = span.part(done, most);
        if (from_all || p.rank == p.root) copy_to(p, lane, chunk.count, own_input(p, chunk.first), slab(p, p.rank));
        if (!barrier(p, lane)) return false;
#pragma unroll 1
        for (u32 n = 0; n < (from_all ? p.size : 1); n++) {
            u32 sender = from_all ? nth_after(p, n) : p.root;
            u64 first = (from_all ? sender * p.signature.count : 0) + chunk.first;
            copy_to(p, lane, chunk.count, slab(p, sender), own_output(p, first));
        }
        if (!barrier(p, lane)) return false;
    }
    return true;
}

DEVICE void broadcast_direct(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    u64 from = lane.input[p.root] + span.first * p.type_bytes, to = own_output(p, span.first);
    if (from != to) copy_to(p, lane, span.count, from, to);
}

DEVICE void reduce_scatter_direct(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    u64 offset = (p.rank * p.signature.count + span.first) * p.type_bytes;
    reduce_ranks(p, lane, span.count, [&](u32 rank) { return lane.input[rank] + offset; },
                 1, [&](u32) { return own_output(p, span.first); });
}

DEVICE bool reduce_scatter_staged(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    u32 most = slot_count(p, p.size, p.type_bytes);
    auto slot = [&](u32 owner, u32 sender) { return slab(p, owner) + sender * most * p.type_bytes; };
    for (u64 done = 0; done < span.count; done += most) {
        Span chunk = span.part(done, most);
#pragma unroll 1
        for (u32 n = 0; n < p.size; n++) {
            u32 owner = nth_after(p, n);
            copy_to(p, lane, chunk.count, own_input(p, owner * p.signature.count + chunk.first), slot(owner, p.rank));
        }
        if (!barrier(p, lane)) return false;
        reduce_ranks(p, lane, chunk.count, [&](u32 rank) { return slot(p.rank, rank); },
                     1, [&](u32) { return own_output(p, chunk.first); });
        if (!barrier(p, lane)) return false;
    }
    return true;
}

DEVICE bool pass_along_ring(const Params& p, Lane& lane) {
    return exchange(p, lane, 1 << nth_after(p, 1), 1 << nth_after(p, p.size - 1));
}

// Hop h of a chunk writes slot h of the next rank. That needs no acknowledgement: a rank that has
// made N - 1 more hops has heard, by way of the ring, that the next rank has read the slot.
DEVICE bool allreduce_ring(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    bool widens = p.type == F16 || p.type == BF16;
    u32 hops = 2 * (p.size - 1), slot_bytes = widens ? sizeof(float) : p.type_bytes;
    u32 most = slot_count(p, hops, slot_bytes);
    for (u64 done = 0; done < span.count; done += most * p.size) {
#pragma unroll 1
        for (u32 hop = 0; hop <= hops; hop++) {
            Span part = slice(p, span.part(done, most * p.size), nth_after(p, 2 * p.size - hop));
            u64 input = own_input(p, part.first), output = own_output(p, part.first);
            u64 received = slab(p, p.rank) + (u64(hop) - 1) * most * slot_bytes;
            u64 sent = slab(p, nth_after(p, 1)) + hop * most * slot_bytes;
            if (hop < p.size) {
                bool completes = hop == p.size - 1;
                plan(p, lane, part.count, hop == 0 ? 1 : 2, [&](u32 n) { return n == 0 ? input : received; },
                     completes ? 2 : 1, [&](u32 n) { return completes && n == 0 ? output : sent; }, completes);
                if (widens) accumulate(lane.transfer, p.type, completes);
                else reduce(lane.transfer, p.type);
                __syncthreads();
            } else {
                copy_to_many(p, lane, part.count, received, hop < hops ? 2 : 1, [&](u32 n) { return n == 0 ? output : sent; });
            }
            if (hop < hops && !pass_along_ring(p, lane)) return false;
        }
    }
    return true;
}

// A chunk has only N - 1 hops, so chunks alternate between two sets of slots.
DEVICE bool allgather_ring(const Params& p, Lane& lane) {
    Span span = lane_span(p);
    u32 hops = p.size - 1, most = slot_count(p, 2 * hops, p.type_bytes), first_slot = 0;
    for (u64 done = 0; done < span.count; done += most, first_slot = hops - first_slot) {
        Span chunk = span.part(done, most);
#pragma unroll 1
        for (u32 hop = 0; hop <= hops; hop++) {
            u64 output = own_output(p, nth_after(p, p.size - hop) * p.signature.count + chunk.first);
            u64 received = slab(p, p.rank) + (u64(first_slot + hop) - 1) * most * p.type_bytes;
            u64 sent = slab(p, nth_after(p, 1)) + (first_slot + hop) * most * p.type_bytes;
            copy_to_many(p, lane, chunk.count, hop == 0 ? own_input(p, chunk.first) : received,
                         hop < hops ? 2 : 1, [&](u32 n) { return n == 0 ? output : sent; });
            if (hop < hops && !pass_along_ring(p, lane)) return false;
        }
    }
    return true;
}

DEVICE bool run(const Params& p, Lane& lane) {
    if (p.program == BARRIER) return greet(p, lane, false);
    bool ring = p.program == ALLREDUCE_RING || p.program == ALLGATHER_RING;
    bool direct = false, ok = true;
    if (p.program == ALLREDUCE_ONE_SHOT) {
        ok = allreduce_one_shot(p, lane);
    } else {
        if (!greet(p, lane, !ring)) return false;
        stamp(p, lane, DATA_START);
        direct = !ring && all_reachable(p, lane);
        if (direct) {
            if (p.program == ALLREDUCE_TWO_SHOT) allreduce_two_shot(p, lane);
            else if (p.program == ALLGATHER_DIRECT) allgather_direct(p, lane);
            else if (p.program == REDUCE_SCATTER) reduce_scatter_direct(p, lane);
            else broadcast_direct(p, lane);
        } else if (p.program == ALLREDUCE_RING) ok = allreduce_ring(p, lane);
        else if (p.program == ALLGATHER_RING) ok = allgather_ring(p, lane);
        else if (p.program == ALLREDUCE_TWO_SHOT) ok = allreduce_staged(p, lane);
        else if (p.program == REDUCE_SCATTER) ok = reduce_scatter_staged(p, lane);
        else ok = gather_staged(p, lane);
    }
    if (!ok) return false;
    stamp(p, lane, DATA_END);
    // Until this barrier, peers may be reading our input and writing our output.
    return !direct || barrier(p, lane);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) collscope_collective(const __grid_constant__ Params p) {
    __shared__ Lane lane;
    enter(p, lane);
    if (lane.failed || !run(p, lane)) give_up(p, lane);
    if (threadIdx.x == 0) leave(p, lane);
}
