#include "model.h"

static bool is(const Task *t, const char *func) { return !strcmp(t->func, func); }
static bool is_transfer(const Task *t) { return is(t, "Send") || is(t, "Recv"); }

Comm open_comm(uint64_t id, const char *name, int size, int place) {
  return (Comm){.context = init(id, name, size, place), .rank = place};
}

Task collective(Comm *comm, const char *func, size_t count) {
  return (Task){.comm = comm, .func = func, .dtype = "ncclFloat32", .count = count, .channels = 4, .used = 4};
}

Task transfer_with(Comm *comm, const char *func, int peer, size_t count) {
  Task task = collective(comm, func, count);
  task.peer = peer;
  if (count == 0) task.used = 0;
  return task;
}

void begin_event(Comm *comm, void **handle, Event event) {
  if (version == 4) {
    if (event.type > 0xff) return;
    if (event.type == P2P) event.p2p.channels = 1; /* left uninitialised by newer NCCLs */
    if (event.type == P2P) event.p2p.group = (void *)-1;
    if (event.type == COLL) event.coll.group = (void *)-1;
    event.type |= 0xa5a5a5a5a5a5a500;
  }
  plugin->start(comm->context, handle, &event);
}

void *call(Task *tasks, int n, bool captured) {
  int m = __atomic_load_n(&mask, __ATOMIC_RELAXED);
  void *api = NULL;
  if (m) begin_event(tasks->comm, &api, (Event){.type = GROUP_API, .group_api = {captured, n > 1 ? 2 : 1}});
  bare_state(api, GROUP_OPENED);
  for (Task *t = tasks; t < tasks + n; t++) {
    void *stream = (void *)0x5000;
    Event e = {.type = COLL_API, .parent = api, .coll_api = {t->func, t->count, t->dtype, t->peer, stream, captured, 0}};
    if (is_transfer(t)) e = (Event){.type = P2P_API, .parent = api, .p2p_api = {t->func, t->count, t->dtype, stream, captured, 0}};
    if (m) begin_event(t->comm, &t->comm->call, e);
    stop(t->comm->call);
    t->mask = m, t->captured = captured, t->call = t->comm->call;
  }
  bare_state(api, GROUP_CLOSING);
  return api;
}

void launch(Task *tasks, int n) {
  Comm *comm = tasks->comm;
  bool kernels = tasks->mask & KERNEL_CH;
  /* A replay has a host callback only if the proxy has work. With -x, that is so on rank 0. */
  if (!tasks->mask || (tasks->captured && !kernels && !(steps && comm->rank == 0))) return;
  void *group = NULL;
  begin_event(comm, &group, (Event){.type = GROUP});
  for (Task *t = tasks; t < tasks + n; t++) {
    Event e = {.type = is_transfer(t) ? P2P : COLL, .parent = version == 4 ? group : t->call, .rank = comm->rank};
    if (is_transfer(t)) {
      int announced = version >= 7 ? t->used : t->channels;
      e.p2p = (__typeof__(e.p2p)){t->func, NULL, t->dtype, t->count, t->peer, announced, group, 0};
    } else {
      bool copies = is(t, "AllGather") || is(t, "Broadcast");
      uint64_t *seq = &comm->seq[is(t, "AllGather") + 2 * is(t, "Broadcast")];
      e.coll = (__typeof__(e.coll)){*seq, t->func, NULL, NULL, copies ? 4 * t->count : t->count, t->peer,
                                    copies ? "ncclInt8" : t->dtype, t->channels, 16, "TREE", "LL128", group,
                                    NULL, false, 0};
      if (!t->captured || (kernels && (group || t->call))) ++*seq;
    }
    begin_event(comm, &t->handle, e);
  }
  for (Task *t = tasks; t < tasks + n; t++) stop(t->handle);
  stop(group);
}

void enqueue(Task *tasks, int n) {
  void *api = call(tasks, n, false);
  for (int from = 0, to = 1; from < n; to++)
    if (to == n || tasks[to].comm != tasks[from].comm) launch(tasks + from, to - from), from = to;
  stop(api);
}

void start_channel(Task *t, int channel, uint64_t gpu_ns) {
  Event e = {.type = KERNEL_CH, .parent = t->handle, .kernel = {FIRST_CHANNEL + channel, GPU_EPOCH + gpu_ns}};
  if (t->mask & KERNEL_CH) begin_event(t->comm, &t->comm->kernel[channel], e);
}

void end_channel(Task *t, int channel, uint64_t gpu_ns) {
  state(t->comm->kernel[channel], KERNEL_STOP, GPU_EPOCH + gpu_ns);
  stop(t->comm->kernel[channel]);
}

void execute(Task *t) {
  uint64_t begin = t->comm->gpu_ns + late, end = t->comm->gpu_ns + duration;
  uint64_t inset = t->used > 1 ? (end - begin) / 4 : 0;
  /* A proxy that is behind reports one channel's end before the next one's start. */
  for (int c = 0; c < t->used; c++) {
    start_channel(t, c, c == 1 ? begin : begin + inset);
    end_channel(t, c, c == 0 ? end : end - inset);
  }
  t->comm->gpu_ns = end + GAP_NS;
}

void run_one(Task task) {
  enqueue(&task, 1);
  execute(&task);
}
