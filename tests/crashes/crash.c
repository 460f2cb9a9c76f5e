// Rank 2 fails at the fourth step, in the way that the argument names.
#include <mpi.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 6; step++) {
        double own = rank, sum;
        if (step == 3 && rank == 2) {
            if (!strcmp(argv[1], "segfault")) raise(SIGSEGV);
            if (!strcmp(argv[1], "killed")) raise(SIGKILL);
            if (!strcmp(argv[1], "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
            if (!strcmp(argv[1], "exit")) exit(3);
        }
        MPI_Allreduce(&own, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
