// With -DLIBRARY, an MPI of an ABI that nobody knows. Without, a program that uses it.
#include <stdio.h>

#ifdef LIBRARY
int PMPI_Comm_rank(void *comm, int *rank) { return *rank = 0; }
int MPI_Init(void *argc, void *argv) { return 0; }
int MPI_Sendrecv(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k,
                 long l) {
    return printf("%ld %ld %ld %ld %ld %ld %ld %ld %ld %ld %ld %ld", a, b, c, d, e, f, g, h, i, j, k, l);
}
#else
int MPI_Init(void *, void *);
int MPI_Sendrecv(long, long, long, long, long, long, long, long, long, long, long, long);

int main(void) {
    MPI_Init(0, 0);
    for (int call = 0; call < 2; call++) printf(" gave %d\n", MPI_Sendrecv(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12));
}
#endif
