/* The programs of release/jobs.c on real NCCL, with every rank on GPU 0.
 *
 *   nvcc real_job.c -Xcompiler -rdynamic -lnccl -o real_job
 *   real_job CALLS RANKS STEPS
 *
 * CALLS are as in play_program there. From 2.31, t is an allreduce with a user tag and y is one in
 * symmetric memory. Only rank 0 writes to $EVENT_LOG. These variables change the job:
 *
 *   JOB_COUNT      Floats in each call (1024).
 *   JOB_GRAPH      Capture the calls once, and replay them at each step.
 *   JOB_ONE_NODE   Share the GPU as NCCL allows from 2.30, instead of posing as separate hosts.
 *   JOB_STOP_AT    Rank 2 stops before this step.
 *   JOB_CUT_AT     From this step on, rank 1's sockets take no data.
 *   JOB_SLOW       Rank 1's sockets take data slowly.
 *   JOB_ABORT      After a hang, or at the end, abort the communicator. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <errno.h>
#include <nccl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LIMIT_S = 40, HANG_S = 4 };

#define CHECK(call) ({ int failed = (call); if (failed) fprintf(stderr, "%s: %d\n", #call, failed), _exit(3); })

static int rank, ranks;
static size_t count;
static volatile bool is_cut, is_slow;
static ncclComm_t comm;
static cudaStream_t stream;
static void *in, *out;

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

/* Takes the place of the C library's, for NCCL's socket transport. */
ssize_t send(int fd, const void *data, size_t bytes, int flags) {
  if (is_cut && bytes > 1024) return errno = EAGAIN, -1;
  if (is_slow && bytes > 1024) bytes = bytes > 32768 ? 32768 : bytes, usleep(200);
  return sendto(fd, data, bytes, flags, NULL, 0);
}

static void issue(const char *calls) {
  for (const char *call = calls; *call; call++) {
    if (*call == '[') CHECK(ncclGroupStart());
    if (*call == ']') CHECK(ncclGroupEnd());
    if (*call == 'a' || *call == 'y') CHECK(ncclAllReduce(in, out, count, ncclFloat, ncclSum, comm, stream));
    if (*call == 'b' || *call == 'B') CHECK(ncclBroadcast(in, out, count, ncclFloat, *call == 'B', comm, stream));
    if (*call == 's') CHECK(ncclSend(in, count, ncclFloat, (rank + 1) % ranks, comm, stream));
    if (*call == 'r') CHECK(ncclRecv(out, count, ncclFloat, (rank + ranks - 1) % ranks, comm, stream));
    if (*call == 'T') CHECK(ncclAlltoAll(in, out, count, ncclFloat, comm, stream));
#ifdef NCCL_COLLCONFIG_INITIALIZER
    ncclCollConfig_t tagged = NCCL_COLLCONFIG_INITIALIZER;
    tagged.userProfilerTag = 77;
    if (*call == 't') CHECK(ncclAllReduceConfig(in, out, count, ncclFloat, ncclSum, comm, stream, &tagged));
#endif
  }
}

static void allocate(const char *calls) {
  size_t bytes = 4 * count * ranks;
  for (void **buffer = &in; buffer; buffer = buffer == &in ? &out : NULL) {
    ncclWindow_t window;
    if (*calls != 'y') CHECK(cudaMalloc(buffer, bytes));
    if (*calls == 'y') CHECK(ncclMemAlloc(buffer, bytes));
    if (*calls == 'y') CHECK(ncclCommWindowRegister(comm, *buffer, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
  }
}

static void play(const char *calls, int steps) {
  cudaGraph_t graph;
  cudaGraphExec_t replay = NULL;
  if (getenv("JOB_GRAPH")) {
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    issue(calls);
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&replay, graph, 0));
  }
  is_slow = rank == 1 && getenv("JOB_SLOW");
  for (int step = 0; step < steps; step++) {
    bool stops = step == setting("JOB_STOP_AT", -1), is_cut_now = step == setting("JOB_CUT_AT", -1);
    if ((stops || is_cut_now) && !getenv("JOB_ABORT")) alarm(HANG_S);
    is_cut |= is_cut_now && rank == 1;
    if (!(stops && rank == 2)) replay ? CHECK(cudaGraphLaunch(replay, stream)) : issue(calls);
    if (stops || is_cut_now) {
      sleep(getenv("JOB_ABORT") ? HANG_S : LIMIT_S);
      break;
    }
    CHECK(cudaStreamSynchronize(stream));
  }
  if (replay) CHECK(cudaGraphExecDestroy(replay)), CHECK(cudaGraphDestroy(graph));
}

int main(int argc, char **argv) {
  if (argc != 4) return fputs("usage: real_job CALLS RANKS STEPS\n", stderr), 2;
  ranks = atoi(argv[2]), count = setting("JOB_COUNT", 1024);
  struct { ncclUniqueId id; volatile bool is_set; } *shared =
      mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (rank = 0; rank < ranks && fork(); rank++) {}
  if (rank == ranks) {
    int failed = 0;
    for (int status; wait(&status) > 0; failed |= status != 0)
      if (status) printf("a rank ended with status %#x\n", status);
    return failed;
  }
  char host[32];
  snprintf(host, sizeof host, "host%d", rank);
  getenv("JOB_ONE_NODE") ? setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 1) : setenv("NCCL_HOSTID", host, 1);
  if (rank > 0) setenv("EVENT_LOG", "/dev/null", 1);
  alarm(LIMIT_S);
  if (rank == 0) CHECK(ncclGetUniqueId(&shared->id)), shared->is_set = true;
  CHECK(cudaStreamCreate(&stream));
  while (!shared->is_set) usleep(1000);
  CHECK(ncclCommInitRank(&comm, ranks, shared->id, rank));
  allocate(argv[1]);
  play(argv[1], atoi(argv[3]));
  alarm(2 * HANG_S);
  CHECK(getenv("JOB_ABORT") ? ncclCommAbort(comm) : ncclCommDestroy(comm));
  return 0;
}
