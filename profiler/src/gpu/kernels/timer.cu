// One-thread kernels that time launches which know nothing of the profiler.
#include "log.cuh"

extern "C" __global__ void collscope_op_begin(const __grid_constant__ Report report) { log_open(report); }

extern "C" __global__ void collscope_op_end(const __grid_constant__ Report report) { log_close(report); }

extern "C" __global__ void collscope_read_clock(u64* to) { store_relaxed(to, gpu_clock_ns()); }

struct Mark {
    u32* to;
    u64 value;
};

// For drivers without stream memory operations.
extern "C" __global__ void collscope_mark(Mark mark) { store_relaxed(mark.to, u32(mark.value)); }
