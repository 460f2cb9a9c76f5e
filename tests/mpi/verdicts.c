/* MPI jobs that hang, one way each, and legal ones that look as if they might. verdicts.py runs
 * them by name and holds the right answers. Where one rank is at fault, it is rank 2. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
/* A message of LARGE ints is not buffered, so its send waits for its receive. */
enum { FAULTY = 2, LARGE = 1 << 18, STEPS = 12 };

static int rank, size, out[LARGE], in[2][LARGE];

/* Tells the harness that only the fault is left to happen. */
static void ready(void) {
    MPI_Barrier(WORLD);
    puts("ready");
    fflush(stdout);
}

static void stop(void) {
    for (;;) pause();
}

static void allreduce(MPI_Comm comm, int count) { MPI_Allreduce(out, in[0], count, MPI_INT, MPI_SUM, comm); }
static void send_ints(int count, int to, int tag) { MPI_Send(out, count, MPI_INT, to, tag, WORLD); }
static void recv_ints(int count, int from, int tag) { MPI_Recv(in[0], count, MPI_INT, from, tag, WORLD, IGNORE); }

/* Swaps two messages with each neighbour in a line, and receives them in the other order. */
static void exchange(int count, int tag) {
    MPI_Request requests[8];
    int peers[] = {rank > 0 ? rank - 1 : MPI_PROC_NULL, rank + 1 < size ? rank + 1 : MPI_PROC_NULL};
    for (int side = 0; side < 2; side++) {
        MPI_Request *own = requests + 4 * side;
        MPI_Irecv(in[side], 1, MPI_INT, peers[side], tag + 1, WORLD, own);
        MPI_Irecv(in[side] + 1, count, MPI_INT, peers[side], tag, WORLD, own + 1);
        MPI_Isend(out, count, MPI_INT, peers[side], tag, WORLD, own + 2);
        MPI_Isend(out, 1, MPI_INT, peers[side], tag + 1, WORLD, own + 3);
    }
    MPI_Waitall(8, requests, MPI_STATUSES_IGNORE);
}

static void halo(int count, int tag_step, int finalizes) {
    for (int step = 0; step < 2 * STEPS; step++) {
        if (step == STEPS) ready();
        if (step == STEPS + 1 && rank == FAULTY) {
            if (finalizes) return;
            stop();
        }
        exchange(count, step * tag_step);
    }
}

static void halo_stop(void) { halo(8, 0, 0); }
static void halo_stop_large(void) { halo(LARGE / 8, 2, 0); }
static void halo_finalize(void) { halo(8, 0, 1); }

static void ring_stop(void) {
    ready();
    for (int step = 0; step < STEPS; step++) {
        if (step == 1 && rank == FAULTY) stop();
        MPI_Sendrecv(out, 8, MPI_INT, (rank + 1) % size, 0, in[0], 8, MPI_INT, (rank + size - 1) % size, 0, WORLD,
                     IGNORE);
    }
}

static void subgroup_chain(void) {
    MPI_Comm pair;
    MPI_Comm_split(WORLD, rank / 2, 0, &pair);
    ready();
    if (rank == FAULTY) stop();
    allreduce(pair, 8);
    allreduce(WORLD, 8);
}

static void finalize_early(void) {
    ready();
    if (rank != FAULTY) allreduce(WORLD, 8);
}

static void extra_call(void) {
    ready();
    if (rank == FAULTY) allreduce(WORLD, 8);
}

// Whatever ends the job wakes the rank first, and the others may then get through this op.
static void frozen(void) {
    ready();
    if (rank == FAULTY) {
        usleep(100 * 1000);
        raise(SIGSTOP);
    }
    for (;;) allreduce(WORLD, 8);
}

static void killed(void) {
    ready();
    if (rank == FAULTY) {
        usleep(100 * 1000);
        raise(SIGKILL);
    }
    allreduce(WORLD, 8);
}

static void other_op(void) {
    MPI_Request request;
    ready();
    if (rank != FAULTY) return allreduce(WORLD, 8);
    MPI_Iallreduce(out, in[0], 8, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, IGNORE);
}

static void other_root(void) {
    ready();
    MPI_Bcast(out, LARGE, MPI_INT, rank == FAULTY ? 1 : 0, WORLD);
}

static void crossed_order(void) {
    MPI_Comm other;
    MPI_Comm_dup(WORLD, &other);
    ready();
    allreduce(rank == FAULTY ? other : WORLD, 8);
    allreduce(rank == FAULTY ? WORLD : other, 8);
}

static void short_receive(void) {
    ready();
    if (rank == 1) send_ints(8, 2, 0);
    if (rank == 2) recv_ints(4, 1, 0);
}

static void other_tag(void) {
    ready();
    if (rank == 1) recv_ints(8, 2, 5);
    if (rank == 2) send_ints(8, 1, 6);
    MPI_Barrier(WORLD);
}

static void send_first(int count) {
    if (rank != 1 && rank != 2) return;
    send_ints(count, 3 - rank, 0);
    recv_ints(count, 3 - rank, 0);
}

static void both_send_first(void) {
    ready();
    send_first(LARGE);
}

/* Rank 0 collects a result from each of the others with `collect`, and then answers them. */
static void workers(void (*collect)(void), void (*fault)(void)) {
    ready();
    if (rank == 0) {
        collect();
        for (int worker = 1; worker < size; worker++) send_ints(1, worker, 1);
        return;
    }
    if (rank == FAULTY && fault) fault();
    send_ints(1, 0, 0);
    recv_ints(1, 0, 1);
}

static void from_any(void) {
    for (int left = size - 1; left > 0; left--) recv_ints(8, MPI_ANY_SOURCE, MPI_ANY_TAG);
}

static void by_probe(void) {
    MPI_Status status;
    for (int left = size - 1; left > 0; left--) {
        MPI_Probe(MPI_ANY_SOURCE, 0, WORLD, &status);
        recv_ints(1, status.MPI_SOURCE, 0);
    }
}

static void by_request(int polls) {
    MPI_Request requests[size];
    for (int worker = 1; worker < size; worker++)
        MPI_Irecv(in[0] + worker, 1, MPI_INT, worker, 0, WORLD, requests + worker - 1);
    for (int left = size - 1, which, done = 1; left > 0; left -= done) {
        if (polls) MPI_Testany(size - 1, requests, &which, &done, IGNORE);
        else MPI_Waitany(size - 1, requests, &which, IGNORE);
        if (!done) usleep(1000);
    }
}

static void by_waitany(void) { by_request(0); }
static void by_polling(void) { by_request(1); }
static void receive_first(void) { recv_ints(1, 0, 1); }
static void wildcard_stop(void) { workers(from_any, stop); }
static void wildcard_deadlock(void) { workers(from_any, receive_first); }
static void probe_stop(void) { workers(by_probe, stop); }
static void waitany_stop(void) { workers(by_waitany, stop); }
static void polling_stop(void) { workers(by_polling, stop); }

static void never_waits(void) {
    MPI_Request request;
    ready();
    MPI_Iallreduce(out, in[0], LARGE, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == FAULTY) stop();
    MPI_Wait(&request, IGNORE);
}

static void *listen_to_any(void *comm) {
    int message;
    MPI_Recv(&message, 1, MPI_INT, MPI_ANY_SOURCE, 0, *(MPI_Comm *)comm, IGNORE);
    return NULL;
}

static void odd_messages(void) {
    for (int step = 0; step < STEPS; step++) exchange(8, 0);
    send_first(1);
    workers(from_any, NULL);
    workers(by_probe, NULL);
    workers(by_waitany, NULL);
    workers(by_polling, NULL);
    if (rank == 0) send_ints(3, 1, 7);
    if (rank == 1) recv_ints(100, 0, MPI_ANY_TAG);
}

static void odd_collectives(void) {
    MPI_Datatype four;
    MPI_Type_contiguous(4, MPI_INT, &four);
    MPI_Type_commit(&four);
    MPI_Bcast(out, rank == 1 ? 1 : 4, rank == 1 ? four : MPI_INT, 0, WORLD);
    /* Only the root's receive side counts, and it gives its own part in place. */
    if (rank == 0) MPI_Gather(MPI_IN_PLACE, 99, MPI_DOUBLE, in[0], 1, four, 0, WORLD);
    else MPI_Gather(out, 4, MPI_INT, NULL, rank, MPI_DATATYPE_NULL, 0, WORLD);
    MPI_Scatter(out, rank == 0 ? 2 : -1, MPI_INT, in[0], 2, MPI_INT, 0, WORLD);

    int counts[size], own[size], in_fours[size], places[size];
    for (int peer = 0; peer < size; peer++) {
        counts[peer] = 4 * peer, in_fours[peer] = peer, own[peer] = 4 * rank;
        places[peer] = 4 * size * peer;
    }
    MPI_Gatherv(out, counts[rank], MPI_INT, in[0], counts, places, MPI_INT, 0, WORLD);
    MPI_Allgatherv(out, counts[rank], MPI_INT, in[0], counts, places, MPI_INT, WORLD);
    MPI_Alltoallv(out, rank == 1 ? in_fours : counts, places, rank == 1 ? four : MPI_INT, in[0], own, places, MPI_INT,
                  WORLD);
}

/* A receive stays posted throughout, and on rank 0 a thread is blocked in another. */
static void legal(void) {
    MPI_Comm side;
    MPI_Request unused;
    pthread_t listener;
    int never;
    MPI_Comm_dup(WORLD, &side);
    MPI_Irecv(&never, 1, MPI_INT, (rank + 1) % size, 99, side, &unused);
    if (rank == 0) pthread_create(&listener, NULL, listen_to_any, &side);
    odd_messages();
    odd_collectives();
    if (rank == 1) MPI_Send(out, 1, MPI_INT, 0, 0, side);
    if (rank == 0) pthread_join(listener, NULL);
    MPI_Cancel(&unused);
    MPI_Wait(&unused, IGNORE);
}

#define JOB(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} JOBS[] = {
    JOB(halo_stop),      JOB(halo_stop_large), JOB(halo_finalize), JOB(ring_stop),       JOB(subgroup_chain),
    JOB(finalize_early), JOB(extra_call),      JOB(killed),        JOB(other_op),        JOB(other_root),
    JOB(crossed_order),  JOB(short_receive),   JOB(other_tag),     JOB(both_send_first), JOB(wildcard_deadlock),
    JOB(wildcard_stop),  JOB(probe_stop),      JOB(waitany_stop),  JOB(polling_stop),    JOB(never_waits),
    JOB(frozen),         JOB(legal),
};

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (size_t job = 0; job < sizeof JOBS / sizeof *JOBS; job++)
        if (strcmp(argv[1], JOBS[job].name) == 0) JOBS[job].run();
    return MPI_Finalize();
}
