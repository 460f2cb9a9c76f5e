/* What applications do, played to a profiler plugin as real NCCL releases report it.
 *
 *   cc -O2 -pthread nccl.c jobs.c -o jobs -ldl
 *   jobs --list                            each scenario, its right verdicts, and its culprits or -
 *   jobs PLUGIN SCENARIO RANK              one of ranks 0 to 3
 *   jobs PLUGIN RELEASE RANK CALLS STEPS   a program instead: see play_program
 *
 * A rank says "idle" when it has done all that it will, and ends when its standard input is closed.
 * A hung one ends as if killed, without finalize or exit handlers. */
#include "nccl.h"

enum { STEPS = 12, ABSENT = 2, EVERYONE = (1 << RANKS) - 1 };

static void issue(Plan *p) { enter(p), launch(p), return_from(p); }
static void run(Plan p, unsigned silent) { issue(&p), execute(&p, silent, 0); }
static Plan capture(Plan p) { p.captured = true, issue(&p); return p; }

static Plan one(Func func, size_t count, int peer) {
  return (Plan){.size = 1, .tasks = {{.func = func, .count = count, .peer = peer}}};
}

static Plan with(Plan p, Func func, size_t count, int peer) {
  p.tasks[p.size++] = one(func, count, peer).tasks[0];
  p.grouped = true;
  return p;
}

static Plan all_reduce(size_t count) { return one(ALL_REDUCE, count, 0); }
static Plan symmetric(Plan p) { p.symmetric = true; return p; }
static Plan ring_shift(void) { return with(one(SEND, LARGE, (rank + 1) % RANKS), RECV, LARGE, (rank + 3) % RANKS); }

static Plan all_to_all(size_t count) {
  Plan p = {0};
  for (int peer = 0; peer < RANKS; peer++) p = with(with(p, SEND, count, peer), RECV, count, peer);
  return p;
}

static void repeat(int times, Plan p) { while (times--) run(p, 0); }

/* How a scenario ends: all is well, rank 2 never issues the op, or all do and it never finishes. */
typedef enum { WELL, MISSING, STUCK } Ending;
static Ending ending;

static unsigned last_op(void) {
  if (ending == MISSING && rank == ABSENT) wait_to_be_killed();
  return ending == MISSING ? 1 << ABSENT : ending == STUCK ? EVERYONE : 0;
}

static void plain(void) { repeat(STEPS, all_reduce(LARGE)), run(all_reduce(LARGE), last_op()); }
static void killed_idle(void) { plain(), wait_to_be_killed(); }

/* Data-parallel training broadcasts its parameters first. */
static void broadcast_first(void) { repeat(2, one(BROADCAST, LARGE, 0)), plain(); }
static void broadcast_forced(void) { allgatherv_forced = true, broadcast_first(); }
static void broadcast_recent(void) { plain(), run(one(BROADCAST, LARGE, 0), 0), run(all_reduce(LARGE), 0); }
static void broadcast_last(void) { repeat(STEPS, all_reduce(LARGE)), run(one(BROADCAST, LARGE, 0), last_op()); }

/* A small send to self is on channel 0, which is also all that a small collective uses. */
static void self_send(void) {
  for (int step = 0; step < STEPS; step++) run(all_to_all(SMALL), 0), run(all_reduce(SMALL), 0);
  run(all_reduce(SMALL), last_op());
}

static void self_send_wide(void) { repeat(2, all_to_all(HUGE)), plain(); }

/* Only the root of a gather sends to itself, so only its times belong to the op before. */
static void gather_root(void) {
  Plan gather = one(SEND, HUGE, 0);
  for (int peer = 0; rank == 0 && peer < RANKS; peer++) gather = with(gather, RECV, HUGE, peer);
  run(gather, 0);
  for (int step = 0; step < 3 * STEPS; step++) run(all_reduce(LARGE), 0), run(all_reduce(HUGE), 0);
}

static void graph(bool eager_call) {
  run(all_reduce(LARGE), 0);
  Plan p = capture(all_reduce(LARGE));
  for (int step = 0; step < STEPS; step++) {
    if (eager_call && step == 2) run(all_reduce(SMALL), 0);
    replay(&p, 0, 0);
  }
  replay(&p, last_op(), 0);
}
static void graph_alone(void) { graph(false); }
static void graph_and_eager(void) { graph(true); }

/* Rank 3 is late once, in the replay whose times all the later ones repeat. */
static void graph_late_once(void) {
  Plan p = capture(all_reduce(LARGE));
  if (rank == 3) pause_for(20 * MS);
  replay(&p, 0, rank == 3 ? 0 : 20 * MS);
  run(all_reduce(SMALL), 0);
  for (int step = 0; step < 5 * STEPS; step++) replay(&p, 0, 0);
}

static void symmetric_eager(void) {
  repeat(STEPS, symmetric(all_reduce(SMALL))), run(symmetric(all_reduce(SMALL)), last_op());
}

static void symmetric_group(void) {
  Plan p = symmetric(with(all_reduce(SMALL), ALL_REDUCE, SMALL, 0));
  repeat(STEPS, p), run(p, last_op());
}

static void symmetric_graph(void) {
  run(all_reduce(LARGE), 0);
  Plan p = capture(symmetric(all_reduce(SMALL)));
  for (int step = 0; step < STEPS; step++) replay(&p, 0, 0);
  replay(&p, last_op(), 0);
}

/* Without rank 2, rank 0 still finishes one more shift, and then finds its neighbours gone. */
static void ring(void) {
  repeat(STEPS, ring_shift());
  run(ring_shift(), last_op());
  if (ending == MISSING) run(ring_shift(), EVERYONE);
}

/* Without rank 2, rank 0 still finishes its send, and waits for the others in a collective. */
static void pipeline(void) {
  Plan p = {0};
  if (rank > 0) p = with(p, RECV, HUGE, rank - 1);
  if (rank < RANKS - 1) p = with(p, SEND, HUGE, rank + 1);
  for (int step = 0; step < 4; step++) run(p, 0), run(all_reduce(SMALL), 0);
  unsigned silent = last_op();
  run(p, silent), run(all_reduce(SMALL), silent);
}

static void exchange(void) { repeat(4, all_to_all(HUGE)), run(all_to_all(HUGE), last_op()); }

/* The first use of an algorithm or of a peer connects inside the call, before any task event. */
static void connect_for(Plan p) {
  unsigned silent = last_op();
  enter(&p);
  if (silent) wait_to_be_killed();
  pause_for(300 * MS);
  launch(&p), return_from(&p), execute(&p, 0, 0);
}

static void connect_first(void) { connect_for(all_reduce(LARGE)), plain(); }
static void connect_later(void) { repeat(STEPS, all_reduce(SMALL)), connect_for(one(ALL_GATHER, LARGE, 0)); }

/* Rank 1 waits to connect to rank 2, so both are absent from the collective. Only 2 is outside NCCL. */
static void connect_receive(void) {
  repeat(STEPS, all_reduce(SMALL));
  if (rank == 1) connect_for(one(RECV, LARGE, ABSENT));
  if (rank == ABSENT) connect_for(one(SEND, LARGE, 1));
  run(all_reduce(SMALL), last_op());
}

/* A non-blocking communicator returns from the call, and then connects on another thread. */
static void connect_nonblocking(void) {
  Plan p = all_reduce(LARGE);
  unsigned silent = last_op();
  enter(&p), return_from(&p);
  if (silent) wait_to_be_killed();
  pause_for(300 * MS);
  launch(&p), execute(&p, 0, 0), plain();
}

/* Only rank 0 connects for long enough to be noticed, and NCCL launches the larger op first. */
static void connect_group(void) {
  Plan p = with(all_reduce(SMALL), ALL_GATHER, LARGE, 0);
  enter(&p);
  if (rank == 0) pause_for(300 * MS);
  Task first = p.tasks[0];
  p.tasks[0] = p.tasks[1], p.tasks[1] = first;
  launch(&p), return_from(&p), execute(&p, 0, 0), plain();
}

/* The framework gives up on a receive that is still connecting, which makes the call return. */
static void connect_aborted(void) {
  repeat(STEPS, all_reduce(SMALL));
  Plan p = rank == 1 ? one(RECV, LARGE, ABSENT) : all_reduce(SMALL);
  if (rank != 1) run(p, last_op());
  enter(&p), idle(), return_from(&p);
  pause_for(200 * MS);
}

static void broadcast_two_roots(void) { run(with(one(BROADCAST, SMALL, 0), BROADCAST, SMALL, 1), 0), plain(); }
static void symmetric_between(void) { run(all_reduce(LARGE), 0), repeat(3, symmetric(all_reduce(SMALL))), plain(); }
static void exchange_first(void) { run(all_to_all(HUGE), last_op()); }

static void tagged(void) {
  for (int step = 0; step < STEPS; step++) {
    Plan p = symmetric(all_reduce(LARGE));
    p.tasks[0].tag = step % 2 * 77;
    run(p, 0);
  }
}

/* An operator overwrites the mask for a moment, which reaches each rank at another op. */
static void mask_becomes(int other) {
  int own = mask;
  for (int step = 0; step < STEPS; step++) {
    __atomic_store_n(&mask, step > 2 + rank && step < 8 ? other : own, __ATOMIC_RELAXED);
    run(all_reduce(LARGE), 0);
  }
  run(all_reduce(LARGE), last_op());
}
static void mask_without_kernels(void) { mask_becomes(COLL | P2P); }
static void mask_empty(void) { mask_becomes(0); }
static void mask_full(void) { mask_becomes(0xffff); }

/* The job ends right after its last op, of which rank 1 has not heard the end. */
static void leave_early(bool destroys) {
  repeat(STEPS, all_reduce(SMALL));
  reports_are_late = rank == 1;
  run(all_reduce(SMALL), 0);
  if (destroys) comm_destroy();
  exit(0);
}
static void exit_at_once(void) { leave_early(false); }
static void destroy_at_once(void) { leave_early(true); }

/* `inconclusive` is accepted only where the events cannot show whether the last op finished. */
#define HEALTHY WELL, "healthy -"
#define NO_FAULT WELL, "healthy,inconclusive -"
#define RANK_2 MISSING, "missing_rank,dead_rank 2"
#define ALL_STUCK STUCK, "all_stuck -"
#define NOT_HEALTHY STUCK, "all_stuck,inconclusive -"

static const struct { const char *name; int release; void (*play)(void); Ending ending; const char *answer; } SCENARIOS[] = {
    {"plain_healthy", 30, plain, HEALTHY},
    {"plain_killed_idle", 31, killed_idle, HEALTHY},
    {"plain_missing", 27, plain, RANK_2},
    {"plain_stuck", 31, plain, ALL_STUCK},

    {"broadcast_healthy", 31, broadcast_first, HEALTHY},
    {"broadcast_recent_healthy", 31, broadcast_recent, HEALTHY},
    {"broadcast_then_missing", 31, broadcast_first, RANK_2},
    {"broadcast_then_stuck", 31, broadcast_first, NOT_HEALTHY},
    {"broadcast_forced_healthy", 31, broadcast_forced, NO_FAULT},
    {"broadcast_forced_then_stuck", 31, broadcast_forced, NOT_HEALTHY},
    {"broadcast_itself_missing", 30, broadcast_last, RANK_2},

    {"self_send_healthy", 28, self_send, NO_FAULT},
    {"self_send_then_missing", 30, self_send, RANK_2},
    {"self_send_then_stuck", 28, self_send, NOT_HEALTHY},
    {"self_send_wide_then_stuck", 27, self_send_wide, NOT_HEALTHY},
    {"self_send_root_healthy", 30, gather_root, NO_FAULT},
    {"self_send_2_31_healthy", 31, self_send, HEALTHY},
    {"self_send_2_31_stuck", 31, self_send, ALL_STUCK},

    {"graph_healthy", 30, graph_alone, HEALTHY},
    {"graph_stuck", 30, graph_alone, ALL_STUCK},
    {"graph_eager_healthy", 30, graph_and_eager, NO_FAULT},
    {"graph_eager_late_once", 29, graph_late_once, NO_FAULT},
    {"graph_eager_missing", 28, graph_and_eager, RANK_2},
    {"graph_eager_stuck", 30, graph_and_eager, NOT_HEALTHY},
    {"graph_eager_2_31_stuck", 31, graph_and_eager, ALL_STUCK},

    {"symmetric_healthy", 31, symmetric_eager, HEALTHY},
    {"symmetric_group_healthy", 31, symmetric_group, HEALTHY},
    {"symmetric_group_stuck", 31, symmetric_group, ALL_STUCK},
    {"symmetric_graph_healthy", 31, symmetric_graph, NO_FAULT},
    {"symmetric_graph_missing", 31, symmetric_graph, RANK_2},
    {"symmetric_graph_stuck", 31, symmetric_graph, NOT_HEALTHY},

    {"batch_ring_healthy", 30, ring, HEALTHY},
    {"batch_ring_missing", 30, ring, RANK_2},
    {"batch_pipeline_missing", 31, pipeline, RANK_2},
    {"batch_all_to_all_missing", 31, exchange, RANK_2},

    {"connect_slow_healthy", 30, connect_first, HEALTHY},
    {"connect_first_missing", 28, connect_first, RANK_2},
    {"connect_later_missing", 31, connect_later, RANK_2},
    {"connect_later_stuck", 30, connect_later, NOT_HEALTHY},
    {"connect_receive_healthy", 30, connect_receive, HEALTHY},
    {"connect_receive_missing", 30, connect_receive, RANK_2},
    {"connect_nonblocking_healthy", 30, connect_nonblocking, HEALTHY},
    {"connect_nonblocking_missing", 31, connect_nonblocking, RANK_2},
    {"connect_aborted_missing", 30, connect_aborted, RANK_2},
    {"connect_group_healthy", 30, connect_group, HEALTHY},

    {"broadcast_two_roots_healthy", 30, broadcast_two_roots, HEALTHY},
    {"self_send_first_missing", 28, exchange_first, RANK_2},
    {"symmetric_2_30_healthy", 30, symmetric_between, HEALTHY},
    {"symmetric_2_30_missing", 30, symmetric_eager, RANK_2},
    {"symmetric_2_30_stuck", 30, symmetric_eager, NOT_HEALTHY},
    {"symmetric_tagged_healthy", 32, tagged, HEALTHY},

    {"mask_without_kernels_healthy", 31, mask_without_kernels, NO_FAULT},
    {"mask_without_kernels_stuck", 31, mask_without_kernels, NOT_HEALTHY},
    {"mask_empty_healthy", 31, mask_empty, NO_FAULT},
    {"mask_empty_stuck", 31, mask_empty, NOT_HEALTHY},
    {"mask_full_healthy", 31, mask_full, HEALTHY},

    {"exit_at_once_healthy", 30, exit_at_once, NO_FAULT},
    {"destroy_at_once_healthy", 31, destroy_at_once, NO_FAULT},
};
enum { SCENARIO_COUNT = sizeof SCENARIOS / sizeof *SCENARIOS };

/* Each step makes these calls: a is an allreduce; b and B broadcast from ranks 0 and 1; s sends to the
 * next rank and r receives from the previous; T is an all-to-all; brackets are a group. After a
 * leading G, the calls are captured once and each step replays them. */
static void play_program(const char *calls, int steps) {
  enum { COUNT = 1024, MAX_PLANS = 16 };
  Plan plans[MAX_PLANS] = {0}, *next = plans;
  bool captured = *calls == 'G', in_group = false;
  for (const char *call = calls + captured; *call; call++) {
    if (next == plans + MAX_PLANS || next->size == MAX_TASKS) die("too many calls");
    if (*call == '[' || *call == ']') in_group = *call == '[';
    else if (*call == 'T') *next = all_to_all(COUNT), next->grouped = false;
    else {
      Func func = *call == 'a' ? ALL_REDUCE : *call == 's' ? SEND : *call == 'r' ? RECV : BROADCAST;
      int peer = func == SEND ? (rank + 1) % RANKS : func == RECV ? (rank + 3) % RANKS : *call == 'B';
      *next = with(*next, func, COUNT, peer), next->grouped = in_group;
    }
    if (!in_group) next++;
  }
  for (Plan *p = plans; captured && p < next; p++) *p = capture(*p);
  while (steps--)
    for (Plan *p = plans; p < next; p++) captured ? replay(p, 0, 0) : run(*p, 0);
}

int main(int argc, char **argv) {
  if (argc == 2 && !strcmp(argv[1], "--list")) {
    for (int i = 0; i < SCENARIO_COUNT; i++) printf("%s %s\n", SCENARIOS[i].name, SCENARIOS[i].answer);
    return 0;
  }
  if ((argc != 4 && argc != 6) || strlen(argv[3]) != 1 || (rank = argv[3][0] - '0') < 0 || rank >= RANKS)
    die("usage: jobs --list | jobs PLUGIN SCENARIO RANK | jobs PLUGIN RELEASE RANK CALLS STEPS");
  if (argc == 6) {
    release = atoi(argv[2]);
    comm_init(argv[1]);
    play_program(argv[4], atoi(argv[5]));
  } else {
    int chosen = 0;
    while (strcmp(SCENARIOS[chosen].name, argv[2]))
      if (++chosen == SCENARIO_COUNT) die("no such scenario; see --list");
    release = SCENARIOS[chosen].release, ending = SCENARIOS[chosen].ending;
    comm_init(argv[1]);
    SCENARIOS[chosen].play();
  }
  idle(); /* for longer than the timeout, as while saving a checkpoint */
  comm_destroy();
  return 0;
}
