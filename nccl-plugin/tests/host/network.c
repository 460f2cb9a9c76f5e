/* Allreduces on a ring whose ranks are each on a host of their own, with NCCL's network events.
 *
 * Every process works out the whole ring's progress, and reports its own part. -F takes any of:
 *
 *   cut, gpu, sender, receiver   In the last op the link from rank 1 to rank 2 is cut, or rank 2's
 *                                GPU stops, or rank 1 posts no send, or rank 2 posts no receive.
 *   slow-link, slow-host         That link, or both of rank 2's, take ten times as long.
 *   noise                        Steps vary twofold, and now and then one takes 100 times as long.
 *   sockets                      A send completes when it is buffered, not when it arrives.
 *   pxn                          Rank 0's process sends for rank 1, which must have run first. */
#include "model.h"

enum { CHANNELS = 2, STEPS = 12, WINDOW = 4, MAX_RANKS = 16, BYTES = 1 << 20, WIRE_NS = 20000, FAILS_AT = 5 };

/* One channel from a rank to the next: how many steps have reached each stage. */
typedef struct {
  int offered, ready, posted, done, expected, arrived, consumed;
  void *send, *receive, *sends[STEPS], *receives[STEPS];
  Comm *sender, *receiver; /* null unless this process has that end */
} Link;

static bool has(const char *word) { return strstr(fault, word); }

static double now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e9 + t.tv_nsec;
}

static void spend_time_on_the_wire(int from) {
  double ns = WIRE_NS;
  if ((has("slow-link") && from == 1) || (has("slow-host") && (from == 1 || from == 2))) ns *= 10;
  if (has("noise")) ns *= drand48() < 0.01 ? 100 : 0.7 + 0.7 * drand48();
  for (double end = now_ns() + ns; now_ns() < end;) {}
}

static void *begin_step(Comm *comm, void *op, int index) {
  void *handle = NULL;
  if (comm && mask & WANTS_STEP) begin_event(comm, &handle, (Event){.type = PROXY_STEP, .parent = op, .step = {index}});
  return handle;
}

/* One look at a link by both its proxies. Says whether anything moved. */
static bool poll_link(Link *l, int from, bool may_fail) {
  bool failing = may_fail && from == 1;
  if (l->offered < STEPS && l->offered < l->done + WINDOW) {
    l->sends[l->offered] = begin_step(l->sender, l->send, l->offered);
    return state(l->sends[l->offered++], SEND_GPU_WAIT, 1), true;
  }
  if (l->expected < STEPS && l->expected < l->consumed + WINDOW) {
    begin_step(l->receiver, l->receive, l->expected); /* a start that is never stopped */
    if (!(failing && has("receiver") && l->expected == FAILS_AT)) {
      l->receives[l->expected] = begin_step(l->receiver, l->receive, l->expected);
      return state(l->receives[l->expected++], RECV_WAIT, 1), true;
    }
  }
  if (l->posted < l->ready) {
    state(l->sends[l->posted], SEND_PEER_WAIT, 1); /* at every look */
    bool may_send = has("sockets") || l->posted < l->expected;
    if (may_send && !(failing && has("sender") && l->posted == FAILS_AT))
      return state(l->sends[l->posted++], SEND_WAIT, BYTES), true;
  }
  if (l->arrived < l->posted && l->arrived < l->expected && !(failing && has("cut") && l->arrived == FAILS_AT)) {
    state(l->receives[l->arrived], RECV_FLUSH_WAIT, BYTES);
    return state(l->receives[l->arrived++], RECV_GPU_WAIT, BYTES), true;
  }
  if (l->done < (has("sockets") ? l->posted : l->arrived)) {
    if (l->sender) spend_time_on_the_wire(from);
    return stop(l->sends[l->done++]), true;
  }
  return false;
}

/* A GPU sends its own data first, then passes on each step that it receives but the last. */
static bool run_gpu(Link *in, Link *out, bool stops) {
  if (stops && out->ready == FAILS_AT) return false;
  bool receives = out->ready > 0, sends = out->ready < STEPS;
  if ((receives && in->consumed == in->arrived) || (sends && out->ready == out->offered)) return false;
  if (receives) stop(in->receives[in->consumed++]);
  return out->ready += sends, true;
}

/* What the proxy that sends for a rank is told of an op. */
typedef struct { void *context, *op; int pid; } Issuer;

static void *begin_proxy_op(Comm *comm, Issuer issuer, int of, int channel, bool is_send) {
  void *handle = NULL;
  Event e = {.type = PROXY_OP, .parent = issuer.op, .rank = of,
             .proxy = {issuer.pid, channel, (of + (is_send ? 1 : ranks - 1)) % ranks, STEPS, BYTES, is_send}};
  if (mask & WANTS_PROXY) begin_event(comm, &handle, e);
  state(handle, OP_IN_PROGRESS, 0);
  return handle;
}

/* Says whether this rank's part has finished. */
static bool run_channel(Task *task, int channel, Issuer relayed, bool may_fail) {
  Link links[MAX_RANKS] = {0}, *in = &links[(rank + ranks - 1) % ranks], *out = &links[rank];
  Issuer own = {task->comm->context, task->handle, getpid()};
  Comm foreign = {.context = relayed.context};
  in->receive = begin_proxy_op(in->receiver = task->comm, own, rank, channel, false);
  if (!(has("pxn") && rank == 1)) out->send = begin_proxy_op(out->sender = task->comm, own, rank, channel, true);
  if (relayed.context) links[1].send = begin_proxy_op(links[1].sender = &foreign, relayed, 1, channel, true);
  for (bool moved = true; moved;) {
    moved = false;
    for (int r = 0; r < ranks; r++) {
      while (poll_link(&links[r], r, may_fail)) moved = true;
      moved |= run_gpu(&links[(r + ranks - 1) % ranks], &links[r], may_fail && has("gpu") && r == 2);
    }
  }
  for (Link *l = links; l < links + ranks; l++) {
    if (l->done == STEPS) stop(l->send);
    if (l->consumed == STEPS) stop(l->receive);
  }
  return in->consumed == STEPS;
}

void network(void) {
  if (ranks < 3 || ranks > MAX_RANKS) die("-S network takes 3 to 16 ranks");
  srand48(rank);
  Comm comm = open_comm(comm_id, "world", ranks, rank);
  FILE *pxn = has("pxn") && rank <= 1 ? fopen("pxn", rank == 1 ? "w" : "r") : NULL;
  for (long op = 0; op < ops; op++) {
    Task task = collective(&comm, "AllReduce", BYTES);
    task.channels = task.used = CHANNELS;
    enqueue(&task, 1);
    Issuer own = {comm.context, task.handle, getpid()}, relayed = {0};
    if (pxn && (rank == 1 ? fwrite(&own, sizeof own, 1, pxn) : fread(&relayed, sizeof relayed, 1, pxn)) != 1)
      die("rank 1 must run before rank 0");
    for (int c = 0; c < CHANNELS; c++) {
      start_channel(&task, c, comm.gpu_ns);
      if (run_channel(&task, c, relayed, op == ops - 1)) end_channel(&task, c, comm.gpu_ns + duration);
    }
    comm.gpu_ns += duration + GAP_NS;
  }
  if (pxn) fclose(pxn);
  linger();
  finalize(comm.context);
}
