// Makes every kind of call that the preload wraps, on 4 ranks, in all the odd ways that MPI allows.
// Rank 0 prints a checksum of all results, statuses and error codes, and the ops that the ranks
// counted themselves. Arguments that MPI must ignore are garbage.
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if MPI_VERSION < 4 && defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
#include <mpi-ext.h>
#define MPI_Allreduce_init MPIX_Allreduce_init
#define MPI_Bcast_init MPIX_Bcast_init
#endif
#define HAS_PERSISTENT (MPI_VERSION >= 4 || OPEN_MPI)

enum { RANKS = 4, THREADS = 3 };
enum {
    ALLREDUCE, ALLGATHER, REDUCE_SCATTER, BROADCAST, REDUCE, GATHER, SCATTER, ALLTOALL, ALLTOALLV,
    BARRIER, SEND, RECV, KINDS
};
static const char *const NAMES[KINDS] = {
    "allreduce", "allgather", "reduce_scatter", "broadcast", "reduce", "gather", "scatter",
    "alltoall", "alltoallv", "barrier", "send", "recv",
};

#define WORLD MPI_COMM_WORLD
#define BAD_TYPE ((MPI_Datatype)0x1234)
#define BAD_ARRAY ((int *)8)

static long counts[KINDS];
static unsigned long checksum;
static int rank, next, previous;
static int in[4 * RANKS], out[4 * RANKS];
static const int ONES[RANKS] = {1, 1, 1, 1}, PLACES[RANKS] = {0, 1, 2, 3};

static void mix(long value) { checksum = checksum * 31 + (unsigned long)value; }

static void count(int kind, int ops) { __atomic_fetch_add(&counts[kind], ops, __ATOMIC_RELAXED); }

static void done(int kind, int code) {
    count(kind, 1);
    mix(code);
    for (int i = 0; i < 4 * RANKS; i++) mix(out[i]);
}

static void mix_status(MPI_Status *status) {
    int elements;
    MPI_Get_count(status, MPI_INT, &elements);
    mix(status->MPI_SOURCE), mix(status->MPI_TAG), mix(elements);
}

static void collectives(MPI_Comm comm) {
    int root = rank == 1;
    MPI_Datatype pair, types[RANKS] = {MPI_INT, MPI_INT, MPI_INT, MPI_INT};
    MPI_Type_contiguous(2, MPI_INT, &pair), MPI_Type_commit(&pair);
    int bytes[RANKS] = {0, 4, 8, 12}, growing[RANKS] = {0, 1, 2, 3}, starts[RANKS] = {0, 0, 1, 3};

    done(BARRIER, MPI_Barrier(comm));
    done(ALLREDUCE, MPI_Allreduce(in, out, 3, MPI_INT, MPI_SUM, comm));
    done(ALLREDUCE, MPI_Allreduce(MPI_IN_PLACE, out, 3, MPI_INT, MPI_BXOR, comm));
    done(REDUCE, MPI_Reduce(in, out, 2, MPI_INT, MPI_MAX, 1, comm));
    done(BROADCAST, MPI_Bcast(out, root ? 1 : 2, root ? pair : MPI_INT, 1, comm));
    done(GATHER, root ? MPI_Gather(MPI_IN_PLACE, -7, BAD_TYPE, out, 1, pair, 1, comm)
                      : MPI_Gather(in, 2, MPI_INT, NULL, -7, BAD_TYPE, 1, comm));
    done(GATHER, root ? MPI_Gatherv(in, 1, MPI_INT, out, growing, starts, MPI_INT, 1, comm)
                      : MPI_Gatherv(in, rank, MPI_INT, NULL, BAD_ARRAY, BAD_ARRAY, BAD_TYPE, 1, comm));
    done(SCATTER, root ? MPI_Scatter(in, 2, MPI_INT, MPI_IN_PLACE, -7, BAD_TYPE, 1, comm)
                       : MPI_Scatter(NULL, -7, BAD_TYPE, out, 1, pair, 1, comm));
    done(SCATTER, root ? MPI_Scatterv(in, growing, starts, MPI_INT, out, 1, MPI_INT, 1, comm)
                       : MPI_Scatterv(NULL, BAD_ARRAY, BAD_ARRAY, BAD_TYPE, out, rank, MPI_INT, 1, comm));
    done(ALLGATHER, MPI_Allgather(MPI_IN_PLACE, -7, BAD_TYPE, out, 2, MPI_INT, comm));
    done(ALLGATHER, MPI_Allgatherv(in, rank, MPI_INT, out, growing, starts, MPI_INT, comm));
    done(ALLTOALL, MPI_Alltoall(in, 1, pair, out, 2, MPI_INT, comm));
    done(ALLTOALLV, MPI_Alltoallv(in, ONES, PLACES, MPI_INT, out, ONES, PLACES, MPI_INT, comm));
    done(ALLTOALLV,
         MPI_Alltoallv(MPI_IN_PLACE, BAD_ARRAY, BAD_ARRAY, BAD_TYPE, out, ONES, PLACES, MPI_INT, comm));
    done(ALLTOALLV, MPI_Alltoallw(in, ONES, bytes, types, out, ONES, bytes, types, comm));
    done(REDUCE_SCATTER, MPI_Reduce_scatter(in, out, growing, MPI_INT, MPI_SUM, comm));
    done(REDUCE_SCATTER, MPI_Reduce_scatter_block(in, out, 2, MPI_INT, MPI_SUM, comm));
    mix(MPI_Scan(in, out, 1, MPI_INT, MPI_SUM, comm)), mix(out[0]);
    MPI_Type_free(&pair);

    MPI_Request requests[3];
    MPI_Iallreduce(in, out, 1, MPI_INT, MPI_SUM, comm, &requests[0]);
    MPI_Ibarrier(comm, &requests[1]);
    MPI_Iallgather(in, 1, MPI_INT, out + 4, 1, MPI_INT, comm, &requests[2]);
    done(ALLREDUCE, MPI_Waitall(3, requests, MPI_STATUSES_IGNORE));
    count(BARRIER, 1), count(ALLGATHER, 1);
#if HAS_PERSISTENT
    MPI_Allreduce_init(in, out, 1, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, &requests[0]);
    MPI_Bcast_init(out + 1, 1, MPI_INT, 2, comm, MPI_INFO_NULL, &requests[1]);
    for (int round = 0; round < 3; round++) {
        MPI_Start(&requests[rank % 2]), MPI_Start(&requests[1 - rank % 2]);
        done(ALLREDUCE, MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
        count(BROADCAST, 1);
    }
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
#endif
#if MPI_VERSION >= 4 && !defined(OPEN_MPI)
    MPI_Count large[RANKS] = {0, 1, 2, 3};
    MPI_Aint large_starts[RANKS] = {0, 0, 1, 3};
    done(ALLREDUCE, MPI_Allreduce_c(in, out, 3, MPI_INT, MPI_SUM, comm));
    done(ALLGATHER, MPI_Allgatherv_c(in, rank, MPI_INT, out, large, large_starts, MPI_INT, comm));
#endif
}

static void transfers(void) {
    MPI_Status status, statuses[6];
    MPI_Request requests[6];
    int flag, index, indices[6], finished;

    done(SEND, MPI_Sendrecv(in, 2, MPI_INT, next, 1, out, 9, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &status));
    mix_status(&status);
    done(SEND, MPI_Sendrecv_replace(out, 2, MPI_INT, next, 2, previous, 2, WORLD, MPI_STATUS_IGNORE));
    count(RECV, 2);
    MPI_Send(in, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    MPI_Recv(out, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, MPI_STATUS_IGNORE);

    // Each way to complete three small sends, which may share a handle, and receives in another order.
    for (int way = 0; way < 8; way++) {
        for (int i = 0; i < 3; i++) {
            int source = way % 2 ? MPI_ANY_SOURCE : previous;
            MPI_Irecv(out + 4 * i, 4, MPI_INT, source, 12 - i, WORLD, &requests[i]);
            MPI_Isend(in, 1 + i, MPI_INT, next, 10 + i, WORLD, &requests[3 + i]);
        }
        for (int left = 6; left > 0; left -= finished) {
            MPI_Request *last = &requests[left - 1];
            finished = 1;
            switch (way) {
            case 0: MPI_Wait(last, MPI_STATUS_IGNORE); break;
            case 1: MPI_Waitall(6, requests, MPI_STATUSES_IGNORE), finished = 6; break;
            case 2: MPI_Waitany(6, requests, &index, &status); break;
            case 3: MPI_Waitsome(6, requests, &finished, indices, MPI_STATUSES_IGNORE); break;
            case 4: MPI_Test(last, &finished, &status); break;
            case 5: MPI_Testall(6, requests, &flag, statuses), finished = 6 * flag; break;
            case 6: MPI_Testany(6, requests, &index, &finished, MPI_STATUS_IGNORE); break;
            case 7: MPI_Testsome(6, requests, &finished, indices, statuses); break;
            }
            if (!finished) usleep(200);
        }
        done(BARRIER, MPI_Barrier(WORLD));
        count(SEND, 3), count(RECV, 3);
    }

    MPI_Message message;
    for (int i = 0; i < 4; i++) MPI_Issend(in, 1 + i, MPI_INT, next, 20 + i, WORLD, &requests[i]);
    MPI_Probe(MPI_ANY_SOURCE, 20, WORLD, &status);
    done(RECV, MPI_Recv(out, 4, MPI_INT, status.MPI_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE));
    for (flag = 0; !flag; usleep(200)) MPI_Iprobe(previous, 21, WORLD, &flag, MPI_STATUS_IGNORE);
    done(RECV, MPI_Recv(out, 4, MPI_INT, previous, 21, WORLD, &status));
    MPI_Mprobe(MPI_ANY_SOURCE, 22, WORLD, &message, MPI_STATUS_IGNORE);
    done(RECV, MPI_Mrecv(out, 4, MPI_INT, &message, &status));
    mix_status(&status);
    for (flag = 0; !flag; usleep(200)) MPI_Improbe(previous, 23, WORLD, &flag, &message, &status);
    MPI_Imrecv(out, 4, MPI_INT, &message, &requests[4]);
    done(RECV, MPI_Waitall(5, requests, MPI_STATUSES_IGNORE));
    count(SEND, 4);

    static char buffer[4096];
    MPI_Buffer_attach(buffer, sizeof buffer);
    MPI_Bsend_init(in, 2, MPI_INT, next, 30, WORLD, &requests[0]);
    MPI_Recv_init(out, 4, MPI_INT, MPI_ANY_SOURCE, 30, WORLD, &requests[1]);
    for (int round = 0; round < 3; round++) {
        MPI_Startall(2, requests);
        for (flag = 0; !flag; usleep(200)) MPI_Request_get_status(requests[1], &flag, &status);
        done(SEND, MPI_Waitall(2, requests, statuses));
        count(RECV, 1), mix_status(&statuses[1]);
    }
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);

    MPI_Irecv(out, 1, MPI_INT, previous, 40, WORLD, &requests[0]);
    MPI_Cancel(&requests[0]);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    MPI_Isend(in, 1, MPI_INT, next, 41, WORLD, &requests[0]);
    MPI_Request_free(&requests[0]);
    done(RECV, MPI_Recv(out, 1, MPI_INT, previous, 41, WORLD, MPI_STATUS_IGNORE));
    count(SEND, 1);
#if MPI_VERSION >= 4
    MPI_Isendrecv(in, 2, MPI_INT, next, 50, out, 2, MPI_INT, previous, 50, WORLD, &requests[0]);
    done(SEND, MPI_Wait(&requests[0], MPI_STATUS_IGNORE));
    count(RECV, 1);
#endif
}

static void use_and_free(MPI_Comm comm) {
    if (comm == MPI_COMM_NULL) return;
    done(ALLREDUCE, MPI_Allreduce(in, out, 1, MPI_INT, MPI_SUM, comm));
    MPI_Comm_free(&comm);
}

static void communicators(void) {
    MPI_Comm comm, half, inter;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &comm), MPI_Comm_set_name(comm, "solver"), collectives(comm);
    use_and_free(comm);
    MPI_Comm_split(WORLD, rank == 0 ? MPI_UNDEFINED : 0, -rank, &comm), use_and_free(comm);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comm), use_and_free(comm);
    MPI_Comm_idup(WORLD, &comm, &request), MPI_Wait(&request, MPI_STATUS_IGNORE), use_and_free(comm);
    done(BARRIER, MPI_Barrier(MPI_COMM_SELF));

    MPI_Group world, odd;
    MPI_Comm_group(WORLD, &world), MPI_Group_incl(world, 2, (int[]){3, 1}, &odd);
    MPI_Comm_create(WORLD, odd, &comm), use_and_free(comm);
    for (int i = 0; i < 2 && rank % 2; i++) MPI_Comm_create_group(WORLD, odd, 7, &comm), use_and_free(comm);

    MPI_Cart_create(WORLD, 2, (int[]){2, 2}, (int[]){0, 0}, 0, &half);
    mix(MPI_Neighbor_allgather(in, 1, MPI_INT, out, 1, MPI_INT, half));
    MPI_Cart_sub(half, (int[]){0, 1}, &comm), use_and_free(comm), use_and_free(half);
    MPI_Dist_graph_create_adjacent(WORLD, 1, &previous, ONES, 1, &next, ONES, MPI_INFO_NULL, 0, &comm);
    use_and_free(comm);

    // Rank 3 against ranks 0 to 2.
    int alone = rank == 3;
    MPI_Comm_split(WORLD, alone, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, alone ? 0 : 3, 9, &inter);
    done(BROADCAST, MPI_Bcast(out, 2, MPI_INT, alone ? 1 : rank == 1 ? MPI_ROOT : MPI_PROC_NULL, inter));
    done(ALLGATHER, MPI_Allgather(in, 1 + alone, MPI_INT, out, 2 - alone, MPI_INT, inter));
    if (rank == 2) done(SEND, MPI_Send(in, 1, MPI_INT, 0, 0, inter));
    if (alone) done(RECV, MPI_Recv(out, 1, MPI_INT, MPI_ANY_SOURCE, 0, inter, MPI_STATUS_IGNORE));
    MPI_Intercomm_merge(inter, alone, &comm), use_and_free(comm), use_and_free(inter);
    use_and_free(half);
}

// MPI-IO makes collective calls of its own, which are not the program's.
static void files(void) {
    MPI_File file;
    int mode = MPI_MODE_CREATE | MPI_MODE_WRONLY | MPI_MODE_DELETE_ON_CLOSE;
    mix(MPI_File_open(WORLD, "calls.data", mode, MPI_INFO_NULL, &file));
    mix(MPI_File_write_at_all(file, 4 * rank, in, 1, MPI_INT, MPI_STATUS_IGNORE));
    MPI_File_close(&file);
}

static void *exchange(void *thread) {
    int tag = 100 + (int)(long)thread, sent = tag, got;
    for (int i = 0; i < 20; i++) {
        MPI_Request requests[2];
        MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, tag, WORLD, &requests[0]);
        MPI_Isend(&sent, 1, MPI_INT, next, tag, WORLD, &requests[1]);
        for (int all = 0; !all; usleep(100)) MPI_Testall(2, requests, &all, MPI_STATUSES_IGNORE);
        if (got != tag) abort();
        count(SEND, 1), count(RECV, 1);
    }
    return NULL;
}

static void mix_class(int code) {
    int class;
    MPI_Error_class(code, &class);
    mix(class);
}

static void errors(void) {
    MPI_Comm comm;
    MPI_Request requests[2];
    MPI_Comm_dup(WORLD, &comm), MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    mix_class(MPI_Send(in, 1, MPI_INT, 99, 0, comm));
    mix_class(MPI_Bcast(in, -1, MPI_INT, 0, comm));
    mix_class(MPI_Bcast(in, 1, MPI_DATATYPE_NULL, 0, comm));
    count(BROADCAST, 1);
    // A message that is too long, with the statuses ignored. MPICH 4 reports it on the world.
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(in, 4, MPI_INT, next, 0, comm, &requests[0]);
    MPI_Probe(previous, 0, comm, MPI_STATUS_IGNORE);
    MPI_Irecv(out, 1, MPI_INT, previous, 0, comm, &requests[1]);
    mix_class(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
    count(SEND, 1);
}

int main(int argc, char **argv) {
    int provided;
    // Open MPI 4.1 can hang after an error in a wait if it expects several threads.
    MPI_Init_thread(&argc, &argv, argc > 1 ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
    for (int i = 0; i < 4 * RANKS; i++) in[i] = 100 * rank + i;

    if (argc > 1 && !strcmp(argv[1], "errors")) {
        errors();
    } else {
        collectives(WORLD), transfers(), communicators(), files();
        pthread_t threads[THREADS];
        for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, exchange, (void *)i);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    }

    long all[KINDS];
    unsigned long sum;
    count(REDUCE, 2);
    MPI_Reduce(counts, all, KINDS, MPI_LONG, MPI_SUM, 0, WORLD);
    MPI_Reduce(&checksum, &sum, 1, MPI_UNSIGNED_LONG, MPI_SUM, 0, WORLD);
    if (rank == 0) {
        printf("result %lx\n", sum);
        for (int kind = 0; kind < KINDS; kind++)
            if (all[kind]) printf("count %s %ld\n", NAMES[kind], all[kind]);
    }
    return MPI_Finalize();
}
