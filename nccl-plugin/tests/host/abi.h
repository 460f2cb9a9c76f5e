/* NCCL's profiler ABI, v4 to v7, for LP64. */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { /* event types, which are also the mask's bits */
  GROUP = 1 << 0, COLL = 1 << 1, P2P = 1 << 2, PROXY_OP = 1 << 3, PROXY_STEP = 1 << 4,
  PROXY_CTRL = 1 << 5, KERNEL_CH = 1 << 6, NET = 1 << 7, GROUP_API = 1 << 8, COLL_API = 1 << 9,
  P2P_API = 1 << 10, KERNEL_LAUNCH = 1 << 11, COPY_ENGINE = 7 << 12, KERNEL_PHASE = 1 << 15,
  /* An event also fires when only one of its descendants is asked for. */
  WANTS_STEP = PROXY_STEP | NET, WANTS_PROXY = PROXY_OP | WANTS_STEP,
  BELOW_TASK = KERNEL_CH | WANTS_PROXY, WANTS_COLL = COLL | BELOW_TASK,
  WANTS_GROUP = GROUP | P2P | WANTS_COLL, WANTS_GROUP_API = ~PROXY_CTRL,
};
enum { /* event states */
  SEND_GPU_WAIT = 8, SEND_WAIT = 9, RECV_WAIT = 10, RECV_FLUSH_WAIT = 11, RECV_GPU_WAIT = 12,
  OP_IN_PROGRESS = 19, SEND_PEER_WAIT = 20, KERNEL_STOP = 22, GROUP_OPENED = 23, GROUP_CLOSING = 24,
  PHASE_STOP = 31,
};

/* One layout serves all versions: v4 has a one-byte type and no group, and v7 adds every tag. */
typedef struct {
  uint64_t type;
  void *parent;
  int rank;
  union {
    struct { bool captured; int depth; } group_api;
    struct {
      const char *func; size_t count; const char *dtype; int root; void *stream; bool captured; uint64_t tag;
    } coll_api;
    struct { const char *func; size_t count; const char *dtype; void *stream; bool captured; uint64_t tag; } p2p_api;
    struct {
      const char *func; void *buffer; const char *dtype; size_t count; int peer; uint8_t channels; void *group;
      uint64_t tag;
    } p2p;
    struct { void *stream; } launch;
    struct {
      uint64_t seq; const char *func; const void *src; void *dst; size_t count; int root;
      const char *dtype; uint8_t channels, warps; const char *algo, *proto; void *group;
      const char *variant; bool symmetric; uint64_t tag;
    } coll;
    struct { int pid; uint8_t channel; int peer, steps, chunk, is_send; } proxy;
    struct { int index; } step;
    struct { uint8_t channel; uint64_t gpu_ns; } kernel;
    struct { uint8_t channel, id; const char *name; uint64_t gpu_ns; } phase;
  };
} Event;

typedef void Logger(int level, unsigned long flags, const char *file, int line, const char *fmt, ...);
typedef struct {
  const char *name;
  union {
    int (*init_v4)(void **ctx, int *mask, const char *name, uint64_t id, int nodes, int ranks, int rank, Logger *);
    int (*init_v5)(void **ctx, uint64_t id, int *mask, const char *name, int nodes, int ranks, int rank, Logger *);
  };
  int (*start)(void *ctx, void **handle, Event *);
  int (*stop)(void *handle);
  int (*state)(void *handle, int state, uint64_t *arg);
  int (*finalize)(void *ctx);
} Plugin;
