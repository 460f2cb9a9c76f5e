/* Runs one rank's part of a program that run.py wrote, and counts its calls in a shared file.
 * usage: mpi_rank PROGRAM COUNTS */
#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { MOST_COUNT = 240000, MOST_RANKS = 8, MOST_PENDING = 16 };

/* A rank that waits spins. These two make it sleep instead, so that many jobs fit a small machine. */
int sched_yield(void) { return usleep(2000); }
static void rest(int signal) { (void)signal, usleep(12000); }

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank, groups;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    signal(SIGVTALRM, rest);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);

    FILE *program = fopen(argv[1], "r");
    int counts = open(argv[2], O_WRONLY);
    if (!program || counts < 0 || fscanf(program, "%d", &groups) != 1) return 2;
    MPI_Comm comms[MOST_RANKS] = {MPI_COMM_WORLD};
    for (int group = 1, members; group < groups && fscanf(program, "%d", &members) == 1; group++)
        MPI_Comm_split(MPI_COMM_WORLD, members >> rank & 1 ? 0 : MPI_UNDEFINED, rank, &comms[group]);

    float *in = calloc(MOST_COUNT * MOST_RANKS, sizeof *in);
    float *out = calloc(MOST_COUNT * MOST_PENDING, sizeof *out);
    MPI_Request pending[MOST_PENDING];
    MPI_Status statuses[MOST_PENDING];
    int waiting = 0, owner, group, count, peer;
    unsigned char made = 0;
    char op[16];
    while (fscanf(program, "%d %15s %d %d %d", &owner, op, &group, &count, &peer) == 5) {
        if (owner != rank) continue;
        made = made % 255 + 1;
        if (pwrite(counts, &made, 1, rank) != 1) return 2;
        MPI_Comm comm = comms[group];
        float *own = out + waiting * MOST_COUNT;
#define IS(name) (strcmp(op, name) == 0)
        if IS("allreduce") MPI_Allreduce(in, own, count, MPI_FLOAT, MPI_SUM, comm);
        if IS("iallreduce") MPI_Iallreduce(in, own, count, MPI_FLOAT, MPI_SUM, comm, &pending[waiting++]);
        if IS("allgather") MPI_Allgather(in, count, MPI_FLOAT, own, count, MPI_FLOAT, comm);
        if IS("alltoall") MPI_Alltoall(in, count, MPI_FLOAT, own, count, MPI_FLOAT, comm);
        if IS("broadcast") MPI_Bcast(own, count, MPI_FLOAT, peer, comm);
        if IS("reduce") MPI_Reduce(in, own, count, MPI_FLOAT, MPI_SUM, peer, comm);
        if IS("barrier") MPI_Barrier(comm);
        if IS("send") MPI_Send(in, count, MPI_FLOAT, peer, 1, comm);
        if IS("recv") MPI_Recv(own, count, MPI_FLOAT, peer, 1, comm, statuses);
        if IS("isend") MPI_Isend(in, count, MPI_FLOAT, peer, 2, comm, &pending[waiting++]);
        if IS("irecv") MPI_Irecv(own, count, MPI_FLOAT, peer, 2, comm, &pending[waiting++]);
        if IS("waitall") MPI_Waitall(waiting, pending, statuses), waiting = 0;
        if IS("kill") raise(SIGKILL);
        if IS("exit") break;
        while IS("stop") pause();
    }
    return MPI_Finalize();
}
