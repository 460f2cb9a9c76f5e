/* An MPI job with a known delay. Rank 0 prints the mean step time, in ms, from step FROM on.
 *
 * Usage: job data|halo|pipeline sleep|compute STEPS WORK_MS SLOW_RANK DELAY_MS FROM
 * A SLOW_RANK of -1 gives the delay to another rank in each step. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MICRO_BATCHES = 4, ELEMENTS = 1024 };

static int rank, size, computes;
static float out[ELEMENTS], in[2][ELEMENTS];

static double cpu_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void work(double ms) {
    if (!computes) {
        usleep(ms * 1e3);
        return;
    }
    for (double until = cpu_ms() + ms; cpu_ms() < until;) {
    }
}

static void data_parallel(double ms, double delay_ms) {
    for (int bucket = 0; bucket < 3; bucket++) {
        work(ms / 3 + (bucket == 1 ? delay_ms : 0));
        MPI_Allreduce(out, in[0], ELEMENTS, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
}

static void halo(double ms, double delay_ms) {
    MPI_Request requests[4];
    int count = 0;
    work(ms + delay_ms);
    for (int side = 0; side < 2; side++) {
        int peer = rank - 1 + 2 * side;
        if (peer < 0 || peer == size) continue;
        MPI_Irecv(in[side], ELEMENTS, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, &requests[count++]);
        MPI_Isend(out, ELEMENTS, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, &requests[count++]);
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
}

static void pass(int from, int to, double ms) {
    for (int batch = 0; batch < MICRO_BATCHES; batch++) {
        if (from >= 0 && from < size)
            MPI_Recv(in[0], ELEMENTS, MPI_FLOAT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        work(ms / MICRO_BATCHES);
        if (to >= 0 && to < size) MPI_Send(out, ELEMENTS, MPI_FLOAT, to, 0, MPI_COMM_WORLD);
    }
}

static void pipeline(double ms, double delay_ms) {
    pass(rank - 1, rank + 1, (ms + delay_ms) / 3);
    pass(rank + 1, rank - 1, (ms + delay_ms) * 2 / 3);
}

int main(int argc, char **argv) {
    if (argc != 8) return 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    void (*shape)(double, double) =
        !strcmp(argv[1], "data") ? data_parallel : !strcmp(argv[1], "halo") ? halo : pipeline;
    computes = !strcmp(argv[2], "compute");
    int steps = atoi(argv[3]), slow = atoi(argv[5]), from = atoi(argv[7]);

    double start = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    for (int step = 0; step < steps; step++) {
        if (step == from) start = MPI_Wtime();
        int delayed = step >= from && rank == (slow < 0 ? step % size : slow);
        shape(atof(argv[4]), delayed ? atof(argv[6]) : 0);
        MPI_Allreduce(out, in[0], 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0) printf("%f\n", 1e3 * (MPI_Wtime() - start) / (steps - from));
    MPI_Finalize();
    return 0;
}
