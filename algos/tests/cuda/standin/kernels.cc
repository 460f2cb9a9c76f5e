// The project's kernels, compiled for the CPU.
#include <tuple>

#include "device.h"
#include "driver.h"

#include "../kernels.cu"
#include "collectives.cu"
#include "timer.cu"

// The kernel whose PTX is in examples/embed_cuda.rs.
static void scale(float* values, float factor, u32 count) {
    u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) *checked(values + i) *= factor;
}

namespace standin {

template <class T> static T take(void**& next) { return *static_cast<T*>(*next++); }

template <class... Arguments> static Kernel wrap(void (*kernel)(Arguments...)) {
    return [kernel](void** next) -> Job {
        std::tuple<Arguments...> copied{take<Arguments>(next)...};
        return [kernel, copied] { std::apply(kernel, copied); };
    };
}

const Kernel* find_kernel(const std::string& name) {
#define KERNEL(name) {#name, wrap(name)}
    static auto& kernels = *new std::map<std::string, Kernel>{
        KERNEL(collscope_collective), KERNEL(collscope_op_begin), KERNEL(collscope_op_end),
        KERNEL(collscope_read_clock), KERNEL(collscope_mark),     KERNEL(test_spin),
        KERNEL(scale),
    };
    auto found = kernels.find(name);
    return found == kernels.end() ? nullptr : &found->second;
}

}  // namespace standin
