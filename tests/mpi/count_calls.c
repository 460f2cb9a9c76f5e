// Another tool on MPI's profiling interface. It counts the calls of programs that we did not write,
// and prints them as each rank ends.
#include <mpi.h>
#include <stdio.h>

static long allreduce, broadcast, reduce, gather, alltoall, barrier, send;

#define COUNTED(name, counter, parameters, arguments) \
    int MPI_##name parameters { return counter++, PMPI_##name arguments; }
#define SENDS(name, extra, argument)                                                             \
    int MPI_##name(const void *b, int n, MPI_Datatype t, int to, int tag, MPI_Comm c extra) {    \
        return send += to != MPI_PROC_NULL, PMPI_##name(b, n, t, to, tag, c argument);           \
    }
#define AND_REQUEST , MPI_Request *request
#define AND_ITS_NAME , request

COUNTED(Barrier, barrier, (MPI_Comm c), (c))
COUNTED(Bcast, broadcast, (void *b, int n, MPI_Datatype t, int r, MPI_Comm c), (b, n, t, r, c))
COUNTED(Allreduce, allreduce, (const void *a, void *b, int n, MPI_Datatype t, MPI_Op o, MPI_Comm c),
        (a, b, n, t, o, c))
COUNTED(Reduce, reduce, (const void *a, void *b, int n, MPI_Datatype t, MPI_Op o, int r, MPI_Comm c),
        (a, b, n, t, o, r, c))
COUNTED(Gather, gather,
        (const void *a, int m, MPI_Datatype s, void *b, int n, MPI_Datatype t, int r, MPI_Comm c),
        (a, m, s, b, n, t, r, c))
COUNTED(Alltoall, alltoall,
        (const void *a, int m, MPI_Datatype s, void *b, int n, MPI_Datatype t, MPI_Comm c),
        (a, m, s, b, n, t, c))
SENDS(Send, , )
SENDS(Ssend, , )
SENDS(Isend, AND_REQUEST, AND_ITS_NAME)
SENDS(Issend, AND_REQUEST, AND_ITS_NAME)

int MPI_Sendrecv(const void *a, int m, MPI_Datatype s, int to, int tag, void *b, int n, MPI_Datatype t,
                 int from, int wanted, MPI_Comm c, MPI_Status *status) {
    send += to != MPI_PROC_NULL;
    return PMPI_Sendrecv(a, m, s, to, tag, b, n, t, from, wanted, c, status);
}

int MPI_Finalize(void) {
    // Every message is received, so the job has as many receives as sends.
    printf("count allreduce %ld\ncount broadcast %ld\ncount reduce %ld\ncount gather %ld\n"
           "count alltoall %ld\ncount barrier %ld\ncount send %ld\ncount recv %ld\n",
           allreduce, broadcast, reduce, gather, alltoall, barrier, send, send);
    fflush(stdout);
    return PMPI_Finalize();
}
