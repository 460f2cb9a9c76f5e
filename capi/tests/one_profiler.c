// One op each through the C API, MPI and the NCCL plugin, which it calls as NCCL would.

#include "../../nccl-plugin/tests/host/host.h"

#include <collscope.h>
#include <mpi.h>

static void quiet(int level, unsigned long flags, const char *file, int line, const char *fmt, ...) {}

int main(void) {
  collscope_comm_args comm = {.struct_size = sizeof comm, .library = "mccl", .size = 1};
  collscope_op_args barrier = {.struct_size = sizeof barrier, .kind = COLLSCOPE_BARRIER};
  collscope_op_finish(collscope_op_begin(collscope_comm_create(&comm), &barrier));

  MPI_Init(NULL, NULL);
  MPI_Barrier(MPI_COMM_WORLD);

  const Plugin *nccl = dlsym(dlopen(getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW), "ncclProfiler_v5");
  void *context, *handle;
  int events;
  nccl->init_v5(&context, 7, &events, "dp", 1, 1, 0, quiet);
  Event event = {COLL, .coll = {.func = "AllReduce", .count = 1, .dtype = "ncclFloat32", .channels = 1}};
  nccl->start(context, &handle, &event);
  nccl->stop(handle);
  int watchdogs_are_not_one = system("test $(cat /proc/$PPID/task/*/comm | grep -c collscope-watch) = 1");
  nccl->finalize(context);
  return MPI_Finalize() || watchdogs_are_not_one;
}
