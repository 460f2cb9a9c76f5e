// GPU timing through the C++ wrapper. It needs a CUDA driver, or the stand-in for one, and no toolkit.

#include <dlfcn.h>
#include <unistd.h>

#include <collscope.hpp>

#include "check.h"

using namespace collscope;

template <typename... Arguments>
void driver(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so", RTLD_NOW) ?: dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(library && reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) == 0);
}

int main() {
  Comm comm(CommArgs("mccl", 1, 0, 1).device(0));
  CHECK(!GpuTimer(comm) && *collscope_last_error());  // There is no context yet.

  void *context, *stream, *buffer;
  driver("cuInit", 0u);
  driver("cuDevicePrimaryCtxRetain", &context, 0);
  driver("cuCtxSetCurrent", context);
  driver("cuStreamCreate", &stream, 0u);
  driver("cuMemAlloc_v2", &buffer, size_t{1} << 20);
  GpuTimer timer(comm);
  CHECK(timer);

  OpArgs args(COLLSCOPE_ALLREDUCE, 1 << 18, COLLSCOPE_F32);
  for (uint64_t seq = 0; seq < 3; seq++) {
    GpuOp op = timer.begin(args, stream);
    driver("cuMemsetD8Async", buffer, static_cast<unsigned char>(1), size_t{1} << 20, stream);
    op.end();
    driver("cuStreamSynchronize", stream);
    collscope_sample sample = comm.last_sample().value();
    CHECK(sample.seq == seq && sample.timer == COLLSCOPE_TIMER_GPU_EVENTS && sample.running_ns > 0);
  }
  timer.begin(args, stream).fail(700, "the launch failed");
  for (int tries = 0; !comm.failure() && tries < 3000; tries++) usleep(10000);
  CHECK(comm.failure()->code == 700);
}
