// One rank of a job that only pretends to communicate. After 20 allreduces it does what its
// argument says. RANK and WORLD_SIZE give its place.

#include <collscope.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static collscope_comm *comm(const char *name, uint64_t id) {
  collscope_comm_args args = {.struct_size = sizeof args, .library = "mccl", .id = id, .name = name};
  args.rank = atoi(getenv("RANK"));
  args.size = atoi(getenv("WORLD_SIZE"));
  return collscope_comm_create(&args);
}

static collscope_op all_reduce(collscope_comm *on, uint64_t count) {
  collscope_op_args args = {.struct_size = sizeof args, .kind = COLLSCOPE_ALLREDUCE, .count = count};
  return collscope_op_begin(on, &args);
}

// Stands in for the rendezvous: no rank goes on until all have got here.
static void meet(const char *where) {
  char name[256];
  snprintf(name, sizeof name, "%s-%s-%s", where, getenv("COLLSCOPE_RUN_ID"), getenv("RANK"));
  fclose(fopen(name, "w"));
  for (int rank = 0; rank < atoi(getenv("WORLD_SIZE")); rank++) {
    snprintf(name, sizeof name, "%s-%s-%d", where, getenv("COLLSCOPE_RUN_ID"), rank);
    while (access(name, F_OK) != 0) usleep(5000);
  }
}

int main(int argc, char **argv) {
  const char *then = argv[argc - 1];
  alarm(120);
  meet("started");
  collscope_comm *dp = comm("dp", 1), *tp = comm("tp", 2);
  for (int i = 0; i < 20; i++) collscope_op_finish(all_reduce(dp, 1024));
  meet("ready");

  int goes_on = strcmp(then, "pause") == 0 || strcmp(then, "late") == 0;
  if (goes_on) {
    collscope_op overdue = strcmp(then, "late") == 0 ? all_reduce(dp, 1024) : 0;
    getchar();
    collscope_op_finish(overdue);
    collscope_op_finish(all_reduce(dp, 1024));
    getchar();
  }
  if (strcmp(then, "end") == 0 || goes_on) return 0;
  if (strcmp(then, "die") == 0) raise(SIGKILL);
  if (strcmp(then, "wait") == 0) all_reduce(dp, 1024);
  if (strcmp(then, "halve") == 0) all_reduce(dp, 512);
  if (strcmp(then, "cross") == 0) all_reduce(tp, 1024);
  puts("stuck");
  fflush(stdout);
  for (;;) pause();
}
