// Rank 1 leaves out the third allreduce. All ranks have a receive that stays posted throughout.
#include <mpi.h>
#include <unistd.h>

static void converge(int rank) {
    for (int step = 0; step < 5; step++) {
        if (rank == 1 && step == 2) sleep(600);
        double residual = step;
        MPI_Allreduce(MPI_IN_PLACE, &residual, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv) {
    int rank, stop;
    MPI_Request listening;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Irecv(&stop, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &listening);
    converge(rank);
    return MPI_Finalize();
}
