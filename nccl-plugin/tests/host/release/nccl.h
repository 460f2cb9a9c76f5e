/* One rank of a 4-rank, one-node job, as NCCL 2.27 to 2.32 report it to a profiler plugin. */
#pragma once
#include "../abi.h"

enum { RANKS = 4, CHANNELS = 4, MAX_TASKS = 2 * RANKS };
enum { SMALL = 256, LARGE = 1 << 22, HUGE = 1 << 25 }; /* floats; they set the number of channels */
enum { US = 1000, MS = 1000 * US };

typedef enum { ALL_REDUCE, ALL_GATHER, BROADCAST, SEND, RECV, FUNCS } Func;

typedef struct {
  Func func;
  size_t count;
  int peer, mask;
  uint64_t tag;
  void *call, *handle;
  uint64_t watched[CHANNELS]; /* the counts that it was last given; a graph keeps them */
} Task;

/* The calls that one kernel carries. */
typedef struct {
  int size;
  Task tasks[MAX_TASKS];
  bool grouped, captured, symmetric;
  void *api;
} Plan;

extern int rank, release; /* release 31 is NCCL 2.31 */
extern int mask;
/* NCCL_ALLGATHERV_ENABLE is 1, whatever the environment says. */
extern bool allgatherv_forced;
/* The thread that reports kernels gets no time to run. */
extern bool reports_are_late;

_Noreturn void die(const char *why);
void pause_for(uint64_t ns);
/* Says "idle", and waits until standard input is closed. */
void idle(void);
/* The job is stuck, or idle, until the scheduler kills it. */
_Noreturn void wait_to_be_killed(void);

void comm_init(const char *plugin_path);
void comm_destroy(void);

/* The application's calls, up to where ncclGroupEnd makes any connections that are missing. */
void enter(Plan *p);
/* The rest of ncclGroupEnd is these two. A non-blocking communicator returns first. */
void launch(Plan *p);
void return_from(Plan *p);
/* The GPU runs the plan and the application waits for it. Nothing arrives from the `silent` ranks. */
void execute(const Plan *p, unsigned silent, uint64_t waiting_ns);
void replay(Plan *p, unsigned silent, uint64_t waiting_ns);
