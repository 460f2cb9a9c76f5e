// What the host and the kernel share. `layout.rs` mirrors it.
#pragma once
#include "log.cuh"

constexpr u32 MAX_RANKS = 8;
constexpr u32 MAX_LANES = 64;
constexpr u32 MAX_THREADS = 512;
// One-shot allreduce: the lanes that have an inbox, and what each takes from one peer.
constexpr u32 INBOX_LANES = 32;
constexpr u32 INBOX_BYTES = 8192;

// The codes of `DType` and `ReduceOp`.
enum Type { I8 = 0, U8 = 1, I32 = 2, U32 = 3, I64 = 4, U64 = 5, F16 = 6, F32 = 7, F64 = 8, BF16 = 9 };
enum Reduction { SUM = 0, PROD = 1, MAX = 2, MIN = 3, AVG = 4 };

enum Program {
    BARRIER,
    ALLREDUCE_ONE_SHOT,
    ALLREDUCE_TWO_SHOT,
    ALLREDUCE_RING,
    ALLGATHER_DIRECT,
    ALLGATHER_RING,
    REDUCE_SCATTER,
    BROADCAST,
};

// All that ranks must agree on.
struct Signature {
    u64 call;
    u64 count;
};

// A rank's first message in an op. The addresses are valid for the receiver, or 0.
struct Hello {
    Signature signature;
    u64 input, output;
};

// What one lane of one peer writes to this rank.
struct alignas(128) Mailbox {
    u64 flag;        // Twice the peer's step, plus 1 while it may touch this rank's own buffers.
    u64 left;        // The op in which the peer gave up, counted from 1; else 0.
    Hello hello[2];  // By the op's parity, since a peer can be one op ahead.
};

// A rank's device memory that its peers write. The lanes' slabs follow it.
struct Window {
    Mailbox mail[MAX_LANES][MAX_RANKS];
    u8 inbox[INBOX_LANES][2][MAX_RANKS][INBOX_BYTES];
    // The rest is this rank's own. Counters live here so that a graph's replay needs no new argument.
    struct {
        u64 entered, ops, step, unused;
    } lane[MAX_LANES];
    u64 ops;
    u64 lanes_done;
    u64 faults;
    u64 unused[13];
};
static_assert(sizeof(Window) == 4262016, "update layout.rs");

enum Cause { MISMATCH = 1, PEER_LEFT, PEER_GONE, ABORTED, OVERLAP };
constexpr u64 STOP_ABORT = 1 << MAX_RANKS;

// In host memory.
struct Status {
    u64 stop;                // From the host: a bit for each peer that will signal no more, and STOP_ABORT.
    u64 unused[6];
    u64 op;                  // The op that failed, counted from 1.
    u64 finished;            // The last ticket that succeeded.
    u64 stopped;             // Set when a failed kernel has ended. The fields below it are then valid.
    u64 cause, peer;
    Signature ours, theirs;
    u64 waiting[MAX_RANKS];  // The op, counted from 1, that has waited long for this peer; else 0.
};
static_assert(sizeof(Status) == 192, "update layout.rs");

struct Params {
    Window* window[MAX_RANKS];
    u64 input[MAX_RANKS];   // This rank's buffers as each rank addresses them; 0 where it cannot.
    u64 output[MAX_RANKS];
    Status* status;
    Report report;
    Signature signature;
    u64 ticket;             // 0 in a graph.
    u64 lane_count;         // Elements for each lane.
    u32 slab_bytes;
    u32 rank, size, root;
    u32 program, type, type_bytes, reduction;
};
static_assert(sizeof(Params) == 296, "update layout.rs");
