/* What the parts of plugin_host share. */
#pragma once
#include "abi.h"

enum { GAP_NS = 10000 };
#define GPU_EPOCH 1750000000000000000u

/* The options: see the usage. */
extern long version, comm_id, rank, ranks, ops, duration, late, steps, stall_at, missing_at, wait_ms;
extern const char *fault;
extern const Plugin *plugin;
extern int mask;

void die(const char *why);
/* As in NCCL, the first communicator loads the plugin and the last unloads it. */
void *init(uint64_t id, const char *name, int size, int place);
void finalize(void *context);
/* Says "idle", then waits for -w. */
void linger(void);
/* A number from /proc/self/status, such as "Threads:". */
long status(const char *key);
void play(const char *scenario);
void network(void);

static inline void stop(void *handle) { if (handle) plugin->stop(handle); }
static inline void state(void *handle, int s, uint64_t arg) { if (handle) plugin->state(handle, s, &arg); }
static inline void bare_state(void *handle, int s) { if (handle) plugin->state(handle, s, NULL); }
