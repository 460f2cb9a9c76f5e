/* An NCCL profiler plugin that prints every event, to compare a stand-in with the real NCCL.
 *
 *   cc -O2 -shared -fPIC [-DABI=4] event_log.c -o event_log.so
 *
 * It appends to the file $EVENT_LOG, and asks for $EVENT_LOG_MASK or else for Coll, P2p and KernelCh.
 * Handles are numbered from 1, and a line begins with the number of its thread. */
#include "abi.h"

static FILE *out;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long handles, threads;
static char context;

static void print(const char *format, ...) {
  static _Thread_local long thread;
  va_list args;
  va_start(args, format);
  if (!thread) thread = ++threads;
  fprintf(out, "t%ld ", thread - 1);
  vfprintf(out, format, args);
  va_end(args);
}

static void describe(const Event *e, uint64_t type) {
  switch (type) {
  case GROUP: fprintf(out, "Group"); break;
  case GROUP_API: fprintf(out, "GroupApi depth=%d graph=%d", e->group_api.depth, e->group_api.captured); break;
  case COLL_API:
    fprintf(out, "CollApi %s count=%zu %s graph=%d", e->coll_api.func, e->coll_api.count, e->coll_api.dtype, e->coll_api.captured);
    break;
  case P2P_API:
    fprintf(out, "P2pApi %s count=%zu %s graph=%d", e->p2p_api.func, e->p2p_api.count, e->p2p_api.dtype, e->p2p_api.captured);
    break;
  case COLL:
    fprintf(out, "Coll %s seq=%lu count=%zu %s root=%d channels=%d %s/%s", e->coll.func, e->coll.seq, e->coll.count,
            e->coll.dtype, e->coll.root, e->coll.channels, e->coll.algo, e->coll.proto);
    break;
  case P2P:
    fprintf(out, "P2p %s peer=%d count=%zu %s channels=%d", e->p2p.func, e->p2p.peer, e->p2p.count, e->p2p.dtype, e->p2p.channels);
    break;
  case KERNEL_CH: fprintf(out, "KernelCh channel=%d us=%lu", e->kernel.channel, e->kernel.gpu_ns / 1000); break;
  case KERNEL_PHASE: fprintf(out, "KernelPhase channel=%d %s us=%lu", e->phase.channel, e->phase.name, e->phase.gpu_ns / 1000); break;
  case PROXY_OP:
    fprintf(out, "ProxyOp %s rank=%d peer=%d channel=%d steps=%d", e->proxy.is_send ? "Send" : "Recv", e->rank, e->proxy.peer,
            e->proxy.channel, e->proxy.steps);
    break;
  case PROXY_STEP: fprintf(out, "ProxyStep step=%d", e->step.index); break;
  default: fprintf(out, "type=%#lx", type);
  }
}

static int start_event(void *given, void **handle, const Event *e, uint64_t type) {
  pthread_mutex_lock(&lock);
  *handle = (void *)++handles;
  print("start #%ld parent=#%ld ", handles, (long)e->parent);
  describe(e, type);
  fputs(given == &context ? "\n" : " in another context\n", out);
  return pthread_mutex_unlock(&lock);
}

static int stop(void *handle) {
  pthread_mutex_lock(&lock);
  print("stop  #%ld\n", (long)handle);
  return pthread_mutex_unlock(&lock);
}

static int state(void *handle, int state, uint64_t *argument) {
  pthread_mutex_lock(&lock);
  if (state == KERNEL_STOP) print("state #%ld KernelChStop us=%lu\n", (long)handle, *argument / 1000);
  else print("state #%ld %d %lu\n", (long)handle, state, argument ? *argument : 0);
  return pthread_mutex_unlock(&lock);
}

static int init(void **made, uint64_t id, int *mask, const char *name, int nodes, int ranks, int rank, Logger *log) {
  (void)id, (void)name, (void)log;
  const char *path = getenv("EVENT_LOG"), *asked = getenv("EVENT_LOG_MASK");
  if (!out && (!path || !(out = fopen(path, "a")) || setvbuf(out, NULL, _IOLBF, 0))) return 2;
  *made = &context;
  *mask = asked ? strtol(asked, NULL, 0) : COLL | P2P | KERNEL_CH;
  pthread_mutex_lock(&lock);
  print("init rank=%d ranks=%d nodes=%d\n", rank, ranks, nodes);
  return pthread_mutex_unlock(&lock);
}

static int finalize(void *given) {
  pthread_mutex_lock(&lock);
  print(given == &context ? "finalize\n" : "finalize another context\n");
  return pthread_mutex_unlock(&lock);
}

static int init_v4(void **made, int *mask, const char *name, uint64_t id, int nodes, int ranks, int rank, Logger *log) {
  return init(made, id, mask, name, nodes, ranks, rank, log);
}

static int start_v4(void *given, void **handle, Event *e) { return start_event(given, handle, e, e->type & 0xff); }
const Plugin ncclProfiler_v4 = {"event_log", {.init_v4 = init_v4}, start_v4, stop, state, finalize};

#if ABI != 4
static int start(void *given, void **handle, Event *e) { return start_event(given, handle, e, e->type); }
#define PLUGIN {"event_log", {.init_v5 = init}, start, stop, state, finalize}
const Plugin ncclProfiler_v5 = PLUGIN, ncclProfiler_v6 = PLUGIN, ncclProfiler_v7 = PLUGIN;
#endif
