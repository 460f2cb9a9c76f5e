/* The kernel events follow from a model of NCCL's bookkeeping: the GPU and the host each count work
 * items per channel, the GPU stamps a ring slot chosen by its count, and the host watches the slot
 * chosen by its own. There are no network events. */
#include "nccl.h"

enum { SLOTS = 64, MAX_WATCHES = 1024 };

int rank, release, mask;
bool allgatherv_forced, reports_are_late;
static const Plugin *plugin;
static void *library, *context;
static int abi;

void die(const char *why) { fprintf(stderr, "%s\n", why); exit(2); }

static void log_line(int level, unsigned long flags, const char *file, int line, const char *fmt, ...) {
  (void)flags, (void)file, (void)line;
  if (level > 2) return;
  char text[4096];
  va_list args;
  va_start(args, fmt);
  vsnprintf(text, sizeof text, fmt, args);
  va_end(args);
  if (getenv("NCCL_DEBUG")) printf("[%d] NCCL WARN %s\n", rank, text); /* not flushed, as in NCCL */
}

static void *start(Event *e) {
  void *handle = NULL;
  if (abi == 4 && e->type > 0xff) return NULL;
  if (abi == 4) e->type |= 0xa5a5a5a5a5a5a500; /* uninitialised padding */
  plugin->start(context, &handle, e);
  return handle;
}
#define START(wanted, ...) ((wanted) ? start(&(Event){__VA_ARGS__}) : NULL)
static void stop(void *handle) { if (handle) plugin->stop(handle); }
static void state(void *handle, int s, uint64_t *arg) { if (handle) plugin->state(handle, s, arg); }

/* ---- Time ---- */

/* The GPU's clock counts only the scripted pauses, so that a busy machine makes no rank late. */
static uint64_t scripted_ns;

void pause_for(uint64_t ns) {
  scripted_ns += ns;
  for (struct timespec t = {ns / 1000000000, ns % 1000000000}; nanosleep(&t, &t);) {}
}

/* Each GPU's clock has an offset of its own. */
static uint64_t gpu_time(uint64_t ns) { return 1790000000000000000u + rank * 37000000000u + ns; }

void idle(void) {
  if (write(STDOUT_FILENO, "idle\n", 5) < 0) die("cannot write");
  for (char byte; read(STDIN_FILENO, &byte, 1) > 0;) {}
}

void wait_to_be_killed(void) { idle(), _exit(0); }

/* ---- The counters, and the thread that turns them into kernel events ---- */

typedef struct { uint64_t count, gpu_ns; } Stamp;
typedef struct { uint64_t on_host, on_gpu; Stamp began[SLOTS], ended[SLOTS]; } Counter;
static Counter counters[2][CHANNELS]; /* symmetric kernels have the second set */

typedef struct { Counter *counter; uint64_t count; int channel, lane; void *parent, *handle; bool began, phased; } Watch;
static Watch watches[MAX_WATCHES];
static int watch_count;
static sem_t poll_wanted, poll_done;

/* A symmetric kernel waits for its peers for half of its time, and at the end for an eighth. */
static void report_phases(const Watch *w, uint64_t began, uint64_t ended) {
  static const char *const names[] = {"initial_sync", "compute", "final_sync"};
  uint64_t bounds[] = {began, began + (ended - began) / 2, ended - (ended - began) / 8, ended};
  for (int id = 0; id < 3; id++) {
    void *phase = START(true, .type = KERNEL_PHASE, .parent = w->handle, .phase = {w->channel, id, names[id], bounds[id]});
    state(phase, PHASE_STOP, &bounds[id + 1]);
    stop(phase);
  }
}

static void poll_once(void) {
  unsigned blocked = 0; /* before 2.31, a channel's sends and its receives are each watched in order */
  int kept = 0;
  for (int i = 0; i < watch_count; i++) {
    Watch w = watches[i];
    Stamp began = w.counter->began[w.count % SLOTS], ended = w.counter->ended[w.count % SLOTS];
    unsigned queue = release < 31 ? 1u << (2 * w.channel + w.lane) : 0;
    if (!(blocked & queue) && !w.began && began.count >= w.count) {
      w.handle = START(true, .type = KERNEL_CH, .parent = w.parent, .kernel = {w.channel, began.gpu_ns});
      w.began = true;
    }
    if (w.began && ended.count >= w.count) {
      if (w.phased) report_phases(&w, began.gpu_ns, ended.gpu_ns);
      state(w.handle, KERNEL_STOP, &ended.gpu_ns);
      stop(w.handle);
    } else {
      blocked |= queue;
      watches[kept++] = w;
    }
  }
  watch_count = kept;
}

static void *poller(void *unused) {
  for (;;) {
    while (sem_wait(&poll_wanted)) {}
    poll_once();
    sem_post(&poll_done);
  }
  return unused;
}

static void poll_counters(void) {
  if (reports_are_late) return;
  sem_post(&poll_wanted);
  while (sem_wait(&poll_done)) {}
}

/* ---- Calls, and the kernel launch that carries them ---- */

static const char *const NAMES[FUNCS] = {"AllReduce", "AllGather", "Broadcast", "Send", "Recv"};

static char stream, src, dst;
static uint64_t sequence[FUNCS];
static bool last_call_was_captured;

static bool is_transfer(const Task *t) { return t->func >= SEND; }

/* A send and a receive at the same distance are one work item, in one round. */
static int round_of(const Task *t) { return (t->func == SEND ? t->peer - rank : rank - t->peer) & (RANKS - 1); }

static unsigned channels_of(const Task *t) {
  static const int of_round[RANKS] = {0, 2, 1, 3};
  if (t->count >= (is_transfer(t) ? HUGE : LARGE)) return (1 << CHANNELS) - 1;
  return is_transfer(t) ? 1 << (release < 28 ? round_of(t) : of_round[round_of(t)]) : 1;
}

/* Whether task i adds a work item, or shares one with the task before it. */
static bool opens_item(const Plan *p, int i) {
  if (i == 0) return true;
  const Task *t = &p->tasks[i];
  return !p->symmetric && !(is_transfer(t) && round_of(t) == round_of(t - 1));
}

/* NCCL reads the variable once, at the first broadcast, which is after the plugin's init. */
static bool broadcast_loses_mask(void) {
  static int enabled = -1;
  if (enabled < 0) {
    const char *value = getenv("NCCL_ALLGATHERV_ENABLE");
    enabled = allgatherv_forced || !value || !*value || strtol(value, NULL, 0) != 0;
  }
  return release >= 29 && enabled;
}

/* Captured, or with several roots, such broadcasts run as a kernel that the GPU does not count. */
static bool runs_as_allgatherv(const Plan *p, const Task *t) {
  return t->func == BROADCAST && broadcast_loses_mask() && (p->captured || p->size > 1);
}

static bool is_unreported(const Plan *p) { return p->symmetric && release < 31; }

static int by_round(const void *a, const void *b) {
  const Task *x = a, *y = b;
  return 2 * (round_of(x) - round_of(y)) + (int)x->func - (int)y->func;
}

void enter(Plan *p) {
  int m = __atomic_load_n(&mask, __ATOMIC_RELAXED);
  last_call_was_captured = p->captured;
  p->api = START(m & WANTS_GROUP_API, .type = GROUP_API, .group_api = {p->captured, 1 + p->grouped});
  state(p->api, GROUP_OPENED, NULL);
  for (Task *t = p->tasks; t < p->tasks + p->size; t++) {
    t->mask = m = __atomic_load_n(&mask, __ATOMIC_RELAXED);
    if (is_transfer(t))
      t->call = START(m & (P2P_API | P2P | BELOW_TASK), .type = P2P_API, .parent = p->api,
                      .p2p_api = {NAMES[t->func], t->count, "ncclFloat32", &stream, p->captured, t->tag});
    else
      t->call = START(m & (COLL_API | COLL | BELOW_TASK | COPY_ENGINE), .type = COLL_API, .parent = p->api,
                      .coll_api = {NAMES[t->func], t->count, "ncclFloat32", t->peer, &stream, p->captured, t->tag});
    stop(t->call);
    if (t->func == BROADCAST && broadcast_loses_mask()) t->mask = 0;
  }
  state(p->api, GROUP_CLOSING, NULL);
  if (is_transfer(p->tasks)) qsort(p->tasks, p->size, sizeof(Task), by_round);
}

static void *start_task(const Plan *p, const Task *t, void *group) {
  int channels = __builtin_popcount(channels_of(t));
  void *parent = abi == 4 ? group : t->call;
  if (is_transfer(t))
    return START(t->mask & (P2P | BELOW_TASK), .type = P2P, .parent = parent, .rank = rank,
                 .p2p = {NAMES[t->func], &src, "ncclFloat32", t->count, t->peer, channels, group, t->tag});
  if (p->symmetric && (t != p->tasks || !(t->mask & KERNEL_CH))) channels = 0;
  bool in_bytes = t->func != ALL_REDUCE, named = p->symmetric && abi >= 7;
  void *handle = START(t->mask & (COLL | BELOW_TASK), .type = COLL, .parent = parent, .rank = rank,
                       .coll = {sequence[t->func], NAMES[t->func], &src, &dst, t->count * (in_bytes ? 4 : 1),
                                t->peer, in_bytes ? "ncclInt8" : "ncclFloat32", channels, 16,
                                p->symmetric ? "AGxLL_R" : "RING", p->symmetric ? "" : "SIMPLE", group,
                                named ? "AllReduce_AGxLL_R" : NULL, named, t->tag});
  sequence[t->func] += !p->captured || ((group || t->call) && (t->mask & KERNEL_CH));
  return handle;
}

/* The host's side of the counting. Each early return or skipped count is a real release's. */
static void watch_task(Plan *p, int i) {
  Task *t = &p->tasks[i];
  bool wanted = t->mask & KERNEL_CH;
  if (p->symmetric && (p->captured || i > 0)) return;
  if (release >= 31 && !wanted) return;
  if (release < 31 && is_transfer(t) && t->peer == rank) return;
  bool phased = p->symmetric && t->mask & KERNEL_PHASE;
  bool counts = release >= 31 || !p->captured || last_call_was_captured;
  for (int c = 0; c < CHANNELS; c++) {
    if (!(channels_of(t) >> c & 1)) continue;
    Counter *counter = &counters[p->symmetric][c];
    if (counts) t->watched[c] = counter->on_host += opens_item(p, i);
    if (!wanted) continue;
    if (watch_count == MAX_WATCHES) die("too many channels in flight");
    watches[watch_count++] = (Watch){counter, t->watched[c], c, t->func == RECV, t->handle, NULL, false, phased};
  }
}

/* What the host does for each launch, and for each replay of a graph. */
static void announce(Plan *p) {
  if (is_unreported(p)) return;
  void *group = START(p->tasks[0].mask & WANTS_GROUP, .type = GROUP);
  for (int i = 0; i < p->size; i++) p->tasks[i].handle = start_task(p, &p->tasks[i], group);
  for (int i = 0; i < p->size; i++) watch_task(p, i);
  for (int i = 0; i < p->size; i++) stop(p->tasks[i].handle);
  stop(group);
}

void launch(Plan *p) {
  stop(START(p->tasks[0].mask & KERNEL_LAUNCH, .type = KERNEL_LAUNCH, .parent = p->api, .launch = {&stream}));
  if (!p->captured) announce(p);
}

void return_from(Plan *p) { stop(p->api); }

/* Stamps the plan's work items on these channels. A channel's items begin and end as one batch. */
static void stamp(const Plan *p, unsigned channels, bool end, uint64_t ns) {
  if (is_unreported(p) || (p->symmetric && (p->captured || !(p->tasks[0].mask & KERNEL_CH)))) return;
  for (int c = 0; c < CHANNELS; c++) {
    Counter *counter = &counters[p->symmetric][c];
    uint64_t count = counter->on_gpu;
    for (int i = 0; i < p->size; i++) {
      if (!((channels & channels_of(&p->tasks[i])) >> c & 1) || !opens_item(p, i)) continue;
      if (runs_as_allgatherv(p, &p->tasks[i])) continue;
      count++;
      if (p->tasks[i].mask & KERNEL_CH)
        (end ? counter->ended : counter->began)[count % SLOTS] = (Stamp){count, gpu_time(ns)};
    }
    if (end) counter->on_gpu = count;
  }
}

void execute(const Plan *p, unsigned silent, uint64_t waiting_ns) {
  static unsigned launches;
  unsigned stuck = 0;
  uint64_t running_ns = waiting_ns + (launches++ * 7 + rank * 3) % 5 * US;
  for (const Task *t = p->tasks; t < p->tasks + p->size; t++) {
    running_ns += t->count >= HUGE ? 9 * MS : t->count >= LARGE ? 3 * MS : 50 * US;
    if (is_transfer(t) ? silent >> t->peer & 1 : silent) stuck |= channels_of(t);
  }
  poll_counters(); /* the host looks before the kernel has begun */
  uint64_t began = scripted_ns;
  stamp(p, ~0u, false, began);
  poll_counters();
  pause_for(running_ns);
  stamp(p, ~stuck, true, began + running_ns);
  poll_counters();
  if (stuck) wait_to_be_killed();
  pause_for(2 * MS); /* computing */
}

void replay(Plan *p, unsigned silent, uint64_t waiting_ns) {
  if (mask & KERNEL_CH) announce(p); /* else a one-node graph has no host callback */
  execute(p, silent, waiting_ns);
}

/* NCCL takes the newest ABI that both it and the plugin have. */
void comm_init(const char *path) {
  library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) die(dlerror());
  for (abi = release >= 31 ? 7 : release >= 29 ? 6 : release - 23; abi >= 4; abi--) {
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", abi);
    if ((plugin = dlsym(library, symbol))) break;
  }
  if (!plugin) die("the library exports no ncclProfiler symbol that this release takes");
  const uint64_t id = 0x5ce9a21050;
  if (abi == 4 ? plugin->init_v4(&context, &mask, "world", id, 1, RANKS, rank, log_line)
               : plugin->init_v5(&context, id, &mask, "world", 1, RANKS, rank, log_line))
    die("the plugin's init failed");
  pthread_t thread;
  sem_init(&poll_wanted, 0, 0), sem_init(&poll_done, 0, 0);
  if (pthread_create(&thread, NULL, poller, NULL)) die("cannot start a thread");
}

void comm_destroy(void) {
  if (release < 31 && watch_count && !reports_are_late) die("ncclCommDestroy waits for ever for a kernel's events");
  if (context) plugin->finalize(context);
  dlclose(library);
}
