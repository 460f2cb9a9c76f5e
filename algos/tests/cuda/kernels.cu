// Kernels that the tests time.
#include "device.cuh"

// Runs for `ns`, or until `*gate` is not 0. Leaves its length by the GPU's own clock in `*length`.
extern "C" __global__ void test_spin(u64 ns, const u64* gate, u64* length) {
    u64 start = gpu_clock_ns(), now = start;
    while (now - start < ns && !(gate && load_acquire(gate))) {
        relax();
        now = gpu_clock_ns();
    }
    if (length) *length = now - start;
}
