// The C side of the benchmark: a library that is linked to libcollscope.so, as any other would be.

#include <collscope.h>

void *c_comm(const char *dir, uint64_t id, int64_t weight) {
  const char *settings[] = {dir, NULL};
  collscope_start(settings);
  collscope_comm_args args = {.struct_size = sizeof args, .library = "nccl", .id = id, .size = 8};
  args.flags = COLLSCOPE_COMM_HAS_SAMPLING_WEIGHT;
  args.sampling_weight = weight;
  return collscope_comm_create(&args);
}

// Gives how many ops the communicator has had in all.
uint64_t c_ops(collscope_comm *comm, uint64_t ops) {
  collscope_label ring = collscope_label_new("ring", 4);
  collscope_call_site site = collscope_call_site_new(__FILE__, __LINE__, __func__);
  for (uint64_t i = 0; i < ops; i++) {
    collscope_op_args args = {.struct_size = sizeof args,
                              .kind = COLLSCOPE_ALLREDUCE,
                              .count = 1024,
                              .dtype = COLLSCOPE_F32,
                              .reduction = COLLSCOPE_SUM,
                              .algo = ring,
                              .call_site = site};
    collscope_op_finish(collscope_op_begin(comm, &args));
  }
  return collscope_comm_next_seq(comm);
}
