/* What real jobs do beyond one eager collective after another, and what NCCL should never do. */
#include <dirent.h>
#include <sys/wait.h>

#include "model.h"

static Comm world(void) { return open_comm(comm_id, "world", ranks, rank); }

static void leave(Comm *comm) {
  linger();
  finalize(comm->context);
}

/* Captures an allreduce, an allgather and a broadcast, and replays them between eager calls, which
 * only 2.31 and later count rightly. */
static void graph(void) {
  Comm comm = world();
  Task captured[] = {collective(&comm, "AllReduce", 1000), collective(&comm, "AllGather", 250),
                     collective(&comm, "Broadcast", 10)};
  captured[2].peer = 1;
  for (int i = 0; i < 3; i++) stop(call(&captured[i], 1, true));
  for (long step = 0; step < ops; step++) {
    for (int i = 0; i < 3; i++) launch(&captured[i], 1), execute(&captured[i]);
    run_one(collective(&comm, "AllReduce", 1));
  }
  leave(&comm);
}

/* Each step is one group: a send to the right and a receive from the left that use fewer channels
 * than releases before 2.31 announce, and an empty pair. With -s the last receive never ends. */
static void ring(void) {
  Comm comm = world();
  int right = (rank + 1) % ranks, left = (rank + ranks - 1) % ranks;
  for (long step = 0; step < ops; step++) {
    Task batch[] = {transfer_with(&comm, "Recv", left, 512), transfer_with(&comm, "Send", right, 512),
                    transfer_with(&comm, "Recv", left, 0),   transfer_with(&comm, "Send", right, 0)};
    batch[0].used = batch[1].used = 3;
    enqueue(batch, 4);
    if (step == stall_at) start_channel(&batch[0], 9, comm.gpu_ns);
    for (int i = step == stall_at; i < 4; i++) execute(&batch[i]);
  }
  leave(&comm);
}

/* Two ranks both send and then receive, outside any group. */
static void head_to_head(void) {
  Comm comm = world();
  Task send = transfer_with(&comm, "Send", 1 - rank, 1 << 20), recv = transfer_with(&comm, "Recv", 1 - rank, 1 << 20);
  enqueue(&send, 1);
  enqueue(&recv, 1);
  start_channel(&send, 0, 0);
  leave(&comm);
}

/* Pairs of ranks are made first, then the world. One group spans both. With -s, the pair's last
 * allreduce never ends. */
static void comms(void) {
  Comm pair = open_comm(0x100 + rank / 2, NULL, 2, rank % 2), all = world();
  Task both[] = {collective(&pair, "AllReduce", 7), collective(&all, "AllReduce", 7)};
  enqueue(both, 2);
  execute(&both[0]);
  execute(&both[1]);
  for (long step = 0; step < ops; step++) {
    run_one(collective(&all, "AllGather", 64));
    pair.gpu_ns = all.gpu_ns;
    Task task = collective(&pair, "AllReduce", 4096);
    enqueue(&task, 1);
    if (step == stall_at) start_channel(&task, 0, pair.gpu_ns);
    else execute(&task);
    all.gpu_ns = pair.gpu_ns;
  }
  linger();
  finalize(pair.context);
  finalize(all.context);
}

/* Before 2.31, the ops of one communicator cannot be watched after its send to self. Another
 * communicator's op comes last. */
static void half_watched(void) {
  Comm experts = open_comm(0x100, "experts", ranks, rank), all = world();
  for (long step = 0; step < ops; step++) {
    Task to_self[] = {transfer_with(&experts, "Send", rank, 8), transfer_with(&experts, "Recv", rank, 8)};
    enqueue(to_self, 2);
    run_one(collective(&all, "AllReduce", 64));
  }
  linger();
  finalize(experts.context);
  finalize(all.context);
}

/* The handles of ended ops and of a destroyed communicator are used again, while the one op of the
 * communicator that came after it stays unfinished. */
static void stale(void) {
  Comm keeper = open_comm(1, "keeper", 1, 0), old = open_comm(2, "old", 1, 0);
  Task ended = collective(&old, "AllReduce", 1), cut_off = ended;
  enqueue(&ended, 1);
  execute(&ended);
  Comm after_end = old;
  enqueue(&cut_off, 1);
  for (int c = 0; c < 4; c++) start_channel(&cut_off, c, 1);
  for (int c = 0; c < 4; c++) state(after_end.kernel[c], KERNEL_STOP, GPU_EPOCH + 2);
  Comm before_finalize = old;
  finalize(old.context);

  Comm fresh = open_comm(3, "fresh", 1, 0);
  Task waiting = collective(&fresh, "AllReduce", 1);
  enqueue(&waiting, 1);
  for (int c = 0; c < 4; c++) start_channel(&waiting, c, 1);
  for (int c = 0; c < 4; c++) stop(after_end.kernel[c]), stop(before_finalize.kernel[c]);
  /* A plugin that left these places as they are would have the waiting op's channels ended. */
  for (int c = 0; c < 4; c++) old.kernel[c] = fresh.kernel[c];
  execute(&ended);
  execute(&cut_off);
  run_one(collective(&old, "AllReduce", 1));
  plugin->finalize(old.context);
  run_one(collective(&keeper, "AllReduce", 1));
  finalize(fresh.context);
  leave(&keeper);
}

/* Of every eight ops, four lose events. The other four are timed in spite of what else happens. */
static void lossy(void) {
  Comm comm = world();
  for (long step = 0; step < ops; step++) {
    Task t[8];
    for (int i = 0; i < 8; i++) t[i] = collective(&comm, "AllReduce", i + 1);
    t[0].used = 0, t[1].used = 3, t[4].channels = 0;
    for (int i = 0; i < 8; i++) enqueue(&t[i], 1);
    execute(&t[0]);                                                            /* no events */
    execute(&t[1]);                                                            /* a channel short */
    for (int c = 0; c < 4; c++) start_channel(&t[2], c, comm.gpu_ns);          /* no ends */
    for (int c = 0; c < 4; c++) start_channel(&t[3], c, comm.gpu_ns), stop(comm.kernel[c]); /* no times */
    execute(&t[4]);                                                            /* as CollNet */
    for (int c = 0; c < 8; c++) {                                              /* everything twice */
      start_channel(&t[5], c / 2, comm.gpu_ns);
      for (int twice = 0; twice < 2; twice++) end_channel(&t[5], c / 2, comm.gpu_ns + duration);
    }
    for (int bit = 0; bit < 64; bit++) {                                       /* unknown events */
      if (1ull << bit & (GROUP | COLL | P2P | KERNEL_CH | GROUP_API | COLL_API | P2P_API)) continue;
      void *handle = version == 4 && bit > 7 ? NULL : &comm;
      begin_event(&comm, &handle, (Event){.type = 1ull << bit, .parent = t[6].handle});
      if (handle) die("an unknown event kept a stale handle");
    }
    execute(&t[7]);                                                            /* out of order */
    execute(&t[6]);
  }
  leave(&comm);
}

/* -k ops are enqueued whose kernels never report, and then 100 whose kernels do. */
static void flood(void) {
  Comm comm = world();
  for (long i = 0; i < ops; i++) {
    Task task = collective(&comm, "AllReduce", 1);
    enqueue(&task, 1);
  }
  for (int i = 0; i < 100 && stall_at < 0; i++) run_one(collective(&comm, "AllGather", 1));
  leave(&comm);
}

enum { THREADS = 4, POOL = 64 };

static void in_threads(void *(*body)(void *)) {
  pthread_t threads[THREADS];
  for (long i = 0; i < THREADS; i++)
    if (pthread_create(&threads[i], NULL, body, (void *)i)) die("cannot start a thread");
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

typedef struct { Task *tasks; sem_t posted; } Queue;

static void *proxy(void *argument) {
  Queue *queue = argument;
  for (long i = 0; i < ops; i++) {
    while (sem_wait(&queue->posted)) {}
    execute(&queue->tasks[i]);
  }
  return NULL;
}

static void *end_second_channel(void *task) {
  end_channel(task, 1, ((Task *)task)->comm->gpu_ns + duration);
  return NULL;
}

/* Two kernels' channels report in turns, and one end comes from another thread. Only the first
 * channel's start and the second's end give a kernel's whole duration. */
static void overlap(void) {
  Comm comm = world();
  for (long step = 0; step < ops; step++, comm.gpu_ns += 2 * duration) {
    Task a = collective(&comm, "AllReduce", 1), b = a;
    enqueue(&a, 1), enqueue(&b, 1);
    Comm places_of_b = comm;
    b.comm = &places_of_b;
    for (int c = 0; c < 4; c++) start_channel(&a, c, comm.gpu_ns + c * duration / 8);
    for (int c = 0; c < 4; c++) {
      start_channel(&b, c, comm.gpu_ns + c * duration / 8);
      end_channel(&a, c, comm.gpu_ns + (c == 1 ? duration : duration / 2));
    }
    pthread_t thread;
    if (pthread_create(&thread, NULL, end_second_channel, &b)) die("cannot start a thread");
    for (int c = 0; c < 4; c++)
      if (c != 1) end_channel(&b, c, comm.gpu_ns + duration / 2);
    pthread_join(thread, NULL);
  }
  leave(&comm);
}

static void *one_gpu(void *place) {
  Comm comm = open_comm(comm_id, "world", THREADS, (long)place);
  Queue queue = {.tasks = calloc(ops, sizeof(Task))};
  pthread_t thread;
  sem_init(&queue.posted, 0, 0);
  if (!queue.tasks || pthread_create(&thread, NULL, proxy, &queue)) die("cannot start a proxy");
  for (long i = 0; i < ops; i++) {
    queue.tasks[i] = collective(&comm, "AllReduce", 256);
    enqueue(&queue.tasks[i], 1);
    sem_post(&queue.posted);
  }
  pthread_join(thread, NULL);
  free(queue.tasks);
  finalize(comm.context);
  return NULL;
}

/* One process is four ranks, each with a launching thread and a proxy. */
static void threads(void) { in_threads(one_gpu); }

/* Recent contexts and handles of every kind, which all threads share. */
static void *contexts[THREADS], *handles[POOL];

static uint64_t draw(uint64_t *seed) {
  *seed ^= *seed << 13, *seed ^= *seed >> 7, *seed ^= *seed << 17;
  return *seed;
}

static void *any_of(void **pool, int size, uint64_t *seed) {
  uint64_t n = draw(seed);
  return n % 16 ? __atomic_load_n(&pool[n / 16 % size], __ATOMIC_RELAXED) : (void *)(n % 32 ? draw(seed) : 0);
}

static void *babble(void *index) {
  static const char *funcs[] = {"AllReduce", "AllGather", "Broadcast", "Send", "Recv", "New\xff", "", NULL};
  static const char *words[] = {"ncclFloat32", "ncclInt8", "Unknown", "RING", "%s%n", "\xc3", "", NULL};
  static const uint64_t types[] = {GROUP,    COLL,    P2P,      KERNEL_CH,  KERNEL_CH,   GROUP_API,
                                   COLL_API, P2P_API, PROXY_OP, PROXY_STEP, KERNEL_PHASE};
  uint64_t seed = 0x9e3779b97f4a7c15 * (comm_id + (long)index + 1);
#define ANY(array) array[draw(&seed) % (sizeof array / sizeof *array)]
#define HANDLE any_of(handles, POOL, &seed)
#define NUMBER (draw(&seed) % 8 ? draw(&seed) % 4 : draw(&seed) % 2 ? draw(&seed) : -(draw(&seed) % 3))
  for (long i = 0; i < ops; i++) {
    if (i % 5000 == 0) {
      void *made = init(comm_id + (long)index, ANY(words), i == 5000 ? -1 : 4, 1);
      if ((made = __atomic_exchange_n(&contexts[(long)index], made, __ATOMIC_RELAXED))) finalize(made);
    }
    Comm comm = {.context = any_of(contexts, THREADS, &seed)};
    Event e = {.type = ANY(types), .parent = HANDLE};
    if (e.type == COLL)
      e.coll = (__typeof__(e.coll)){NUMBER, ANY(funcs), NULL, NULL, NUMBER, NUMBER, ANY(words), NUMBER, 0,
                                    ANY(words), ANY(words), HANDLE, NULL, NUMBER % 2, NUMBER};
    if (e.type == P2P) e.p2p = (__typeof__(e.p2p)){ANY(funcs), NULL, ANY(words), NUMBER, NUMBER, NUMBER, HANDLE, NUMBER};
    if (e.type == KERNEL_CH) e.kernel.channel = NUMBER, e.kernel.gpu_ns = NUMBER;
    if (e.type == PROXY_OP) e.proxy = (__typeof__(e.proxy)){0, NUMBER, NUMBER, NUMBER, 0, NUMBER};
    if (e.type == PROXY_STEP) e.step.index = NUMBER;
    if (e.type == KERNEL_PHASE) e.phase.id = NUMBER, e.phase.gpu_ns = NUMBER;
    if (e.type == GROUP_API) e.group_api.depth = NUMBER;
    if (e.type == COLL_API) e.coll_api.dtype = ANY(words), e.coll_api.stream = (void *)NUMBER;
    void *handle = NULL;
    begin_event(&comm, &handle, e);
    if (handle) __atomic_store_n(&handles[draw(&seed) % POOL], handle, __ATOMIC_RELAXED);
    plugin->state(HANDLE, draw(&seed) % 2 ? KERNEL_STOP : (int)(draw(&seed) % 33), i % 8 ? &(uint64_t){NUMBER} : NULL);
    if (i % 2) plugin->stop(HANDLE);
  }
  return NULL;
}

/* Four threads send events at random, seeded by -c. A communicator that they never see stays sound. */
static void chaos(void) {
  Comm comm = open_comm(1, "bystander", 4, 1);
  in_threads(babble);
  for (int i = 0; i < THREADS; i++) finalize(contexts[i]);
  plugin->start(comm.context, &(void *){NULL}, NULL);
  plugin->start(comm.context, NULL, &(Event){.type = GROUP});
  for (int i = 0; i < 10; i++) run_one(collective(&comm, "AllReduce", 1));
  leave(&comm);
}

static int open_files(void) {
  DIR *folder = opendir("/proc/self/fd");
  int count = 0;
  while (folder && readdir(folder)) count++;
  if (folder) closedir(folder);
  return count;
}

/* The plugin is loaded, used for 1 + -x ops and unloaded, -k times. Prints what the second half added. */
static void reload(void) {
  long threads = 0, files = 0, memory = 0;
  for (long i = 0; i < ops; i++) {
    if (i == ops / 2) threads = status("Threads:"), files = open_files(), memory = status("RssAnon:");
    Comm comm = open_comm(comm_id + i, "world", ranks, rank);
    for (long op = 0; op <= steps; op++) run_one(collective(&comm, "AllReduce", 1));
    finalize(comm.context);
  }
  linger();
  printf("more_threads=%ld more_files=%ld more_kib=%ld\n", status("Threads:") - threads, open_files() - files,
         status("RssAnon:") - memory);
}

/* One child exits at once, as a data loader's does; another makes a communicator of its own. */
static void forks(void) {
  Comm comm = open_comm(comm_id, "world", 2, 0);
  Task task = collective(&comm, "AllReduce", 1);
  enqueue(&task, 1);
  for (int joins = 0; joins < 2; joins++) {
    int result = 1;
    pid_t child = fork();
    if (child == 0 && joins) {
      Comm own = open_comm(comm_id, "world", 2, 1);
      run_one(collective(&own, "AllReduce", 1));
      finalize(own.context);
    }
    if (child == 0) exit(0);
    if (waitpid(child, &result, 0) < 0 || result) die("a forked child failed");
  }
  execute(&task);
  leave(&comm);
}

void play(const char *name) {
  static const struct { const char *name; void (*play)(void); } all[] = {
      {"graph", graph}, {"ring", ring},   {"head-to-head", head_to_head}, {"comms", comms},
      {"stale", stale}, {"lossy", lossy}, {"flood", flood},               {"threads", threads},
      {"chaos", chaos}, {"reload", reload}, {"forks", forks},               {"overlap", overlap},
      {"network", network}, {"half-watched", half_watched}};
  enum { COUNT = sizeof all / sizeof *all };
  for (int i = 0; i < COUNT; i++) {
    if (strcmp(name, all[i].name)) continue;
    all[i].play();
    return;
  }
  for (int i = 0; i < COUNT; i++) fprintf(stderr, "%s\n", all[i].name);
  die("-S takes one of these");
}
