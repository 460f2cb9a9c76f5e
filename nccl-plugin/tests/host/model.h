/* NCCL's steps one at a time, for scenarios to put in any order. */
#pragma once
#include "host.h"

enum { FIRST_CHANNEL = 3, MAX_CHANNELS = 64 };

typedef struct {
  void *context;
  int rank;
  uint64_t seq[3];                /* for each function */
  uint64_t gpu_ns;                /* the time of its next kernel, after GPU_EPOCH */
  void *call, *kernel[MAX_CHANNELS]; /* NCCL does not clear these between events */
} Comm;

typedef struct {
  Comm *comm;
  const char *func, *dtype;
  size_t count;
  int peer;           /* or the root */
  int channels, used; /* as announced, and as run */
  /* Set by call() and launch(). */
  int mask;
  bool captured;
  void *call, *handle;
} Task;

Comm open_comm(uint64_t id, const char *name, int size, int place);
Task collective(Comm *comm, const char *func, size_t count);
Task transfer_with(Comm *comm, const char *func, int peer, size_t count);

void begin_event(Comm *comm, void **handle, Event event);
/* The application's calls. More than one make a group of its own. Gives the group's handle. */
void *call(Task *tasks, int n, bool captured);
/* One kernel launch, or one replay of it, on one communicator. */
void launch(Task *tasks, int n);
/* call(), a launch() for each communicator, and the group's end. */
void enqueue(Task *tasks, int n);
void start_channel(Task *task, int channel, uint64_t gpu_ns);
void end_channel(Task *task, int channel, uint64_t gpu_ns);
/* The kernel runs for -d, less -a. No one channel spans all of that. */
void execute(Task *task);
void run_one(Task task);
