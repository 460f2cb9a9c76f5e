// What a preloaded tool adds to MPI calls on one rank. Each round times the calls through the tool,
// the same calls made straight into the library, and the floor of two cycle-counter reads.
// Run it with scripts/mpi-preload-cost.sh.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 101, CALLS = 2000 };

struct calls {
    __typeof__(MPI_Allreduce) *allreduce;
    __typeof__(MPI_Irecv) *irecv;
    __typeof__(MPI_Isend) *isend;
    __typeof__(MPI_Waitall) *waitall;
};

static unsigned long cycles(void) {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    unsigned long now;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(now));
    return now;
#endif
}

static void clock_reads(const struct calls *mpi) {
    static volatile unsigned long sum;
    (void)mpi, sum = cycles(), sum = cycles();
}

static void allreduce(const struct calls *mpi) {
    double in = 1, out;
    mpi->allreduce(&in, &out, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void exchange(const struct calls *mpi) {
    double in = 1, out;
    MPI_Request requests[2];
    mpi->irecv(&out, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, &requests[0]);
    mpi->isend(&in, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, &requests[1]);
    mpi->waitall(2, requests, MPI_STATUSES_IGNORE);
}

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static inline double each_ns(void (*work)(const struct calls *), const struct calls *mpi) {
    double start = now_ns();
    for (int call = 0; call < CALLS; call++) work(mpi);
    return (now_ns() - start) / CALLS;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *rounds) {
    qsort(rounds, ROUNDS, sizeof *rounds, ascending);
    return rounds[ROUNDS / 2];
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    Dl_info info;
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Get_library_version"), &info);
    void *library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    struct calls wrapped = {MPI_Allreduce, MPI_Irecv, MPI_Isend, MPI_Waitall};
    struct calls direct = {dlsym(library, "PMPI_Allreduce"), dlsym(library, "PMPI_Irecv"),
                           dlsym(library, "PMPI_Isend"), dlsym(library, "PMPI_Waitall")};
    double floor[ROUNDS], reduced[ROUNDS], exchanged[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        floor[round] = each_ns(clock_reads, NULL);
        reduced[round] = each_ns(allreduce, &wrapped) - each_ns(allreduce, &direct);
        exchanged[round] = each_ns(exchange, &wrapped) - each_ns(exchange, &direct);
    }
    double unit = median(floor), one = median(reduced), three = median(exchanged);
    printf("floor %.1f ns; allreduce +%.1f ns, %.2fx; irecv, isend and waitall +%.1f ns, %.2fx\n", unit,
           one, one / unit, three, three / unit);
    return MPI_Finalize();
}
