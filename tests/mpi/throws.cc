// An error handler throws through MPI, and so through the preload. The program catches it and goes on.
#include <mpi.h>

#include <cstdio>
#include <stdexcept>

static void raise_error(MPI_Comm *, int *, ...) { throw std::runtime_error("refused"); }

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(raise_error, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    int value = 1;
    for (int attempt = 0; attempt < 2; attempt++) {
        try {
            MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_OP_NULL, MPI_COMM_WORLD);
        } catch (const std::runtime_error &error) {
            std::printf("result %s\n", error.what());
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    std::printf("count allreduce 3\n");
    return MPI_Finalize();
}
