// A C library that records 1,000 allreduces.
//
//     export PKG_CONFIG_PATH=$(collscope paths --json | jq -r .pkg_config)
//     cc embed.c $(pkg-config --cflags --libs collscope) -o embed
//     COLLSCOPE_DIR=records ./embed && collscope report records

#include <collscope.h>
#include <inttypes.h>
#include <stdio.h>

enum { COUNT = 4096, OPS = 1000 };

static collscope_comm *comm;
static collscope_label ring;
static collscope_call_site site;

static void all_reduce(float *values, size_t count) {
  collscope_op_args args = {
      .struct_size = sizeof args,
      .kind = COLLSCOPE_ALLREDUCE,
      .count = count,
      .dtype = COLLSCOPE_F32,
      .reduction = COLLSCOPE_SUM,
      .algo = ring,
      .call_site = site,
  };
  collscope_op op = collscope_op_begin(comm, &args);

  collscope_op_start_phase(op, COLLSCOPE_PHASE_DATA);
  for (size_t i = 0; i < count; i++) values[i] += 1;  // Stands in for the transfer.
  collscope_op_finish(op);                            // This closes the phase too.
}

static void print_stats(void *user, const collscope_stats *row) {
  (void)user;
  printf("%s: %" PRIu64 " ops, %" PRIu64 " samples, median %" PRIu64 " ns\n", row->library,
         row->ops, row->samples, row->p50_ns);
}

int main(void) {
  collscope_comm_args args = {
      .struct_size = sizeof args,
      .library = "mccl",
      .id = 0x5eed,  // The same on every rank.
      .rank = 0,
      .size = 1,
      .name = "dp",
  };
  // It is null if profiling is off, and then every call does nothing.
  comm = collscope_comm_create(&args);
  ring = collscope_label_new("ring", 4);
  site = collscope_call_site_new(__FILE__, __LINE__, "all_reduce");

  static float values[COUNT];
  for (int i = 0; i < OPS; i++) all_reduce(values, COUNT);

  collscope_each_stats(print_stats, NULL);
  collscope_comm_destroy(comm);
  return values[0] == OPS ? 0 : 1;
}
