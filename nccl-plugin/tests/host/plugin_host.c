/* A stand-in for NCCL that drives a profiler plugin (ABI v4 to v7) without a GPU.
 *
 *   cc -O2 -pthread plugin_host.c model.c scenarios.c network.c -o plugin_host -ldl
 *
 * Callbacks follow NCCL 2.30's order for eager (not graph-captured) collectives. As in NCCL,
 * the mask is read once per call, an event also fires when only a descendant is enabled, and a
 * NULL handle silences that event's stop and state calls but not its children. LP64 only.
 * With -S it plays one of scenarios.c instead. Kernel events are as they should be: for what real
 * releases send instead, see release/. */
#include "host.h"

enum { CHANNELS = 2, MAX_DEPTH = 1024, LAP = 1024 };

/* What the launching thread hands to the proxy thread. */
typedef struct { long seq; int mask; void *coll; } Work;

static const char USAGE[] =
    "usage: plugin_host [options] PLUGIN.so\n"
    "  -v 4..7   ABI version (newest exported)   -c ID    communicator id (0xc0ffee)\n"
    "  -r RANK   this rank (0)                   -n N     ranks (8)\n"
    "  -k OPS    collectives (100000)            -f FUNC  AllReduce, AllGather, ...\n"
    "  -b BYTES  per-rank payload (1048576)      -d NS    kernel duration (100000)\n"
    "  -a NS     arrive late: the kernel starts NS later, and ends at the same time\n"
    "  -x STEPS  network steps per channel and direction (0: one node)\n"
    "  -q DEPTH  collectives in flight (1)       -t       use a real proxy thread\n"
    "  -s J      op J's kernel never ends        -m J     op J is never issued\n"
    "  -p US     pause after each DEPTH ops      -w MS    wait before finalize\n"
    "  -l        print the plugin's log          -e       exit without finalize\n"
    "  -S NAME   play a scenario instead; -S help lists them\n"
    "  -F FAULT  for -S network: see network.c\n";
long version, comm_id = 0xc0ffee, rank, ranks = 8, ops = 100000;
long duration = 100000, late, steps, stall_at = -1, missing_at = -1, wait_ms;
static long bytes = 1 << 20, depth = 1, pause_us;
static bool threaded, logging, exits_early;
static const char *func = "AllReduce", *scenario, *path;

const char *fault = "";
const Plugin *plugin;
int mask;
static void *context, *library;
static int pid, users;
static double slowest_finalize_ns;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static Work queue[MAX_DEPTH];
static sem_t posted, vacant;

void die(const char *why) { fprintf(stderr, "%s\n", why); exit(2); }

static double now_ns(clockid_t clock) {
  struct timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec * 1e9 + t.tv_nsec;
}

static void log_line(int level, unsigned long flags, const char *file, int line, const char *fmt, ...) {
  if (!logging) return;
  va_list args;
  va_start(args, fmt);
  fprintf(stderr, "[%d/%#lx %s:%d] ", level, flags, file, line);
  vfprintf(stderr, fmt, args);
  fputc('\n', stderr);
  va_end(args);
}

static inline void *start(Event *e) {
  void *handle = NULL;
  if (version == 4) {
    if (e->type > 0xff) return NULL;
    e->type |= 0xa5a5a5a5a5a5a500; /* padding in v4, which NCCL leaves uninitialised */
  }
  plugin->start(context, &handle, e);
  return handle;
}
#define START(wanted, ...) ((wanted) ? start(&(Event){__VA_ARGS__}) : NULL)

/* The application's thread, inside ncclAllReduce(). */
static void issue(long seq, bool gathers) {
  static char stream, src, dst;
  int m = __atomic_load_n(&mask, __ATOMIC_RELAXED);
  void *api = START(m & ~PROXY_CTRL, .type = GROUP_API, .group_api.depth = 1);
  bare_state(api, GROUP_OPENED);
  void *call = START(m & (COLL_API | WANTS_COLL | COPY_ENGINE), .type = COLL_API, .parent = api,
                     .coll_api = {func, bytes / 4, "ncclFloat32", 0, &stream, false, 0});
  stop(call);
  bare_state(api, GROUP_CLOSING);
  stop(START(m & KERNEL_LAUNCH, .type = KERNEL_LAUNCH, .parent = api, .launch = {&stream}));
  void *group = START(m & (GROUP | P2P | WANTS_COLL), .type = GROUP);
  void *coll = START(m & WANTS_COLL, .type = COLL, .parent = version == 4 ? group : call, .rank = rank,
                     .coll = {seq, func, &src, &dst, gathers ? bytes : bytes / 4, 0,
                              gathers ? "ncclInt8" : "ncclFloat32", CHANNELS, 16, "RING", "SIMPLE", group,
                              NULL, false, 0});
  queue[seq % MAX_DEPTH] = (Work){seq, m, coll};
  if (threaded) sem_post(&posted); /* before the stop, so children can race with it as in NCCL */
  stop(coll);
  stop(group);
  stop(api);
}

static void transfer(const Work *w, void *op, bool is_send) {
  uint64_t size = bytes / CHANNELS / steps;
  state(op, OP_IN_PROGRESS, 0);
  for (int i = 0; i < steps; i++) {
    void *step = START(w->mask & WANTS_STEP, .type = PROXY_STEP, .parent = op, .rank = rank, .step = {i});
    if (op) {
      state(step, is_send ? SEND_GPU_WAIT : RECV_WAIT, size);
      state(step, is_send ? SEND_PEER_WAIT : RECV_FLUSH_WAIT, size);
      state(step, is_send ? SEND_WAIT : RECV_GPU_WAIT, size);
    }
    stop(step);
  }
  stop(op);
}

/* The proxy thread, while the kernel runs. The GPU clock is the same in every process. */
static void progress(const Work *w) {
  uint64_t begin = GPU_EPOCH + w->seq * (duration + GAP_NS);
  void *kernel[CHANNELS], *net[2 * CHANNELS];
  int links = steps ? 2 * CHANNELS : 0;
  for (int i = 0; i < links; i++)
    net[i] = START(w->mask & WANTS_PROXY, .type = PROXY_OP, .parent = w->coll, .rank = rank,
                   .proxy = {pid, i / 2, (rank + (i & 1 ? 1 : ranks - 1)) % ranks, steps,
                             bytes / CHANNELS / steps, i & 1});
  for (int c = 0; c < CHANNELS; c++) /* NCCL leaves .rank at 0 here */
    kernel[c] = START(w->mask & KERNEL_CH, .type = KERNEL_CH, .parent = w->coll, .kernel = {c, begin + late});
  if (w->seq == stall_at) return;
  for (int i = 0; i < links; i++) transfer(w, net[i], i & 1);
  for (int c = 0; c < CHANNELS; c++) {
    state(kernel[c], KERNEL_STOP, begin + duration);
    stop(kernel[c]);
  }
}

static void *proxy_main(void *unused) {
  for (long seq = 0; seq < ops; seq++) {
    while (sem_wait(&posted)) {}
    progress(&queue[seq % MAX_DEPTH]);
    sem_post(&vacant);
  }
  return unused;
}

/* Times are the calling thread's CPU time, so with -t they leave out the proxy's callbacks. */
static void run(void) {
  bool gathers = !strcmp(func, "AllGather") || !strcmp(func, "Broadcast"); /* counted in bytes */
  pthread_t proxy;
  sem_init(&posted, 0, 0);
  sem_init(&vacant, 0, depth);
  if (threaded && pthread_create(&proxy, NULL, proxy_main, NULL)) die("cannot start the proxy thread");
  bool split = depth >= 32 && !threaded; /* with fewer, the clock reads would show */
  double began = now_ns(CLOCK_THREAD_CPUTIME_ID), lap_began = began, best = 0, issuing = 0;
  for (long seq = 0, lap_seq = 0; seq < ops;) {
    long end = seq + depth < ops ? seq + depth : ops;
    if (split) issuing -= now_ns(CLOCK_MONOTONIC);
    for (long i = seq; i < end; i++) {
      while (threaded && sem_wait(&vacant)) {}
      issue(i, gathers);
    }
    if (split) issuing += now_ns(CLOCK_MONOTONIC);
    for (; seq < end; seq++)
      if (!threaded) progress(&queue[seq % MAX_DEPTH]);
    if (pause_us) usleep(pause_us);
    if (seq - lap_seq >= LAP) {
      double t = now_ns(CLOCK_THREAD_CPUTIME_ID), each = (t - lap_began) / (seq - lap_seq);
      if (best == 0 || each < best) best = each;
      lap_began = t, lap_seq = seq;
    }
  }
  double each = ops ? (now_ns(CLOCK_THREAD_CPUTIME_ID) - began) / ops : 0;
  if (threaded) pthread_join(proxy, NULL);
  printf("plugin=%s abi=v%ld mask=%#x ops=%ld ns_per_op=%.1f", plugin->name, version,
         __atomic_load_n(&mask, __ATOMIC_RELAXED), ops, each);
  if (best) printf(" best_lap_ns=%.1f", best);
  if (split && ops) printf(" issue_wall_ns=%.1f", issuing / ops);
  putchar('\n');
  fflush(stdout);
}

static const char *parse(int argc, char **argv) {
  static const char letters[] = "vcrnkbdaxqsmpw";
  long *const values[] = {&version, &comm_id, &rank,  &ranks,    &ops,        &bytes,    &duration,
                          &late,    &steps,   &depth, &stall_at, &missing_at, &pause_us, &wait_ms};
  for (int c; (c = getopt(argc, argv, "v:c:r:n:k:b:d:a:x:q:s:m:p:w:f:S:F:tle")) != -1;) {
    const char *letter = strchr(letters, c);
    char *rest;
    if (letter) {
      long value = *values[letter - letters] = strtol(optarg, &rest, 0);
      if (rest == optarg || *rest || value < 0) die(USAGE);
    } else if (c == 'f') func = optarg;
    else if (c == 'S') scenario = optarg;
    else if (c == 'F') fault = optarg;
    else if (c == 'e') exits_early = true;
    else if (c == 't') threaded = true;
    else if (c == 'l') logging = true;
    else die(USAGE);
  }
  if (optind != argc - 1 || rank >= ranks || depth < 1 || depth > MAX_DEPTH || late > duration) die(USAGE);
  if (stall_at >= 0 && stall_at < ops) ops = stall_at + 1;
  if (missing_at >= 0 && missing_at < ops) ops = missing_at;
  return argv[optind];
}

static void load(void) {
  if (!(library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) die(dlerror());
  for (int v = 7; v >= 4; v--) {
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", v);
    if ((!version || version == v) && (plugin = dlsym(library, symbol))) {
      version = v;
      return;
    }
  }
  die("the library exports no matching ncclProfiler_v4 to _v7");
}

void *init(uint64_t id, const char *name, int size, int place) {
  pthread_mutex_lock(&loading);
  if (users++ == 0) load();
  pthread_mutex_unlock(&loading);
  void *made = NULL;
  int nodes = steps ? 2 : 1;
  if (version == 4 ? plugin->init_v4(&made, &mask, name, id, nodes, size, place, log_line)
                   : plugin->init_v5(&made, id, &mask, name, nodes, size, place, log_line))
    die("the plugin's init failed");
  return made;
}

void finalize(void *made) {
  double began = now_ns(CLOCK_MONOTONIC);
  if (made) plugin->finalize(made);
  double took = now_ns(CLOCK_MONOTONIC) - began;
  pthread_mutex_lock(&loading);
  if (took > slowest_finalize_ns) slowest_finalize_ns = took;
  if (--users == 0) dlclose(library);
  pthread_mutex_unlock(&loading);
}

void linger(void) {
  puts("idle");
  fflush(stdout);
  nanosleep(&(struct timespec){wait_ms / 1000, wait_ms % 1000 * 1000000}, NULL);
  if (exits_early) exit(0);
}

long status(const char *key) {
  FILE *file = fopen("/proc/self/status", "r");
  char line[256];
  long value = -1;
  while (file && fgets(line, sizeof line, file))
    if (!strncmp(line, key, strlen(key))) value = atol(line + strlen(key));
  if (file) fclose(file);
  return value;
}

int main(int argc, char **argv) {
  path = parse(argc, argv);
  pid = getpid();
  if (scenario) {
    play(scenario);
  } else {
    context = init(comm_id, "world", ranks, rank);
    run();
    linger();
    finalize(context);
  }
  printf("finalize_ms=%.2f peak_rss_kib=%ld\n", slowest_finalize_ns / 1e6, status("VmHWM:"));
  return 0;
}
