// What device.cuh gives a kernel, for the CPU. A block is an OS thread and its threads are fibers.
// Loads and stores are checked as a GPU's MMU would check them.
#pragma once
#include <cstdint>
#include <cstring>

struct Dim3 {
    unsigned x, y, z;
};
extern thread_local Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {
bool sync_threads(bool vote);
void yield();
void check_access(uint64_t address, size_t bytes);
uint64_t gpu_now();
}  // namespace standin

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __syncthreads() ((void)standin::sync_threads(false))
#define __syncthreads_or(vote) standin::sync_threads(vote)
#define DEVICE inline
#define DEVICE_CALL static

#include "device.cuh"

template <class T> T* element(u64 address) {
    standin::check_access(address, sizeof(T));
    return reinterpret_cast<T*>(address);
}
template <class T> T* checked(T* pointer) { return element<T>(u64(pointer)); }

inline u64 load_relaxed(const u64* from) { return __atomic_load_n(checked(from), __ATOMIC_RELAXED); }
inline u64 load_acquire(const u64* from) { return __atomic_load_n(checked(from), __ATOMIC_ACQUIRE); }
inline void store_relaxed(u32* to, u32 value) { __atomic_store_n(checked(to), value, __ATOMIC_RELAXED); }
inline void store_relaxed(u64* to, u64 value) { __atomic_store_n(checked(to), value, __ATOMIC_RELAXED); }
inline void store_release(u64* to, u64 value) { __atomic_store_n(checked(to), value, __ATOMIC_RELEASE); }
inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline u64 fetch_add(u64* at, u64 amount) { return __atomic_fetch_add(checked(at), amount, __ATOMIC_RELAXED); }
inline u64 fetch_add_acq_rel(u64* at, u64 amount) { return __atomic_fetch_add(checked(at), amount, __ATOMIC_ACQ_REL); }
inline Pack load_pack(u64 address) { return *element<Pack>(address); }
inline void store_pack(u64 address, const Pack& pack) { *element<Pack>(address) = pack; }
inline u64 gpu_clock_ns() { return standin::gpu_now(); }
inline void relax() { standin::yield(); }

inline float f16_to_float(u16 bits) {
    u32 sign = u32(bits & 0x8000) << 16, rest = u32(bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00) return bit_cast<float>(sign | rest | 0x7f800000);
    return bit_cast<float>(sign | rest) * 0x1p112f;
}

inline u16 float_to_f16(float value) {
    u32 bits = bit_cast<u32>(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return 0x7fff;
    if (rest >= 0x47800000) return sign | 0x7c00;
    // Adding a half lets the CPU round a subnormal result.
    if (rest < 0x38800000) return sign | (bit_cast<u32>(bit_cast<float>(rest) + 0.5f) - 0x3f000000);
    return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
}

inline u16 float_to_bf16(float value) {
    u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
