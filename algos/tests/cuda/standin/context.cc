// Devices, contexts and modules, and the controls that tests use.
#include <time.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "driver.h"

namespace standin {

static Context contexts[MAX_DEVICES] = {{0}, {1}, {2}, {3}};
static thread_local Context* context_stack[16];
static thread_local int context_depth;
static thread_local uint64_t blocking_calls;
static std::atomic<int64_t> clock_offset{1'700'000'000'000'000'000};

struct Calls {
    uint64_t count;
    int next_error;
};
static auto& calls_lock = immortal<std::mutex>();
static auto& calls = immortal<std::map<std::string, Calls>>();

static int device_count() {
    const char* count = getenv("STANDIN_DEVICES");
    return count ? std::min(atoi(count), MAX_DEVICES) : 2;
}

Context* current_context() { return context_stack[context_depth]; }

uint64_t gpu_now() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000ull + now.tv_nsec + clock_offset;
}

void count(const char* name) {
    std::lock_guard<std::mutex> lock(calls_lock);
    calls[name].count++;
}

int enter(const char* name, int needs) {
    {
        std::lock_guard<std::mutex> lock(calls_lock);
        Calls& entry = calls[name];
        entry.count++;
        if (int error = entry.next_error) return entry.next_error = 0, error;
    }
    if (needs & BLOCKS) blocking_calls++;
    if (needs & CONTEXT) {
        if (!current_context()) return INVALID_CONTEXT;
        if (int error = current_context()->sticky_error) return error;
    }
    return needs & NO_CAPTURE ? forbid_during_capture() : OK;
}

// The next call of that name fails.
EXPORT void standin_fail_next(const char* name, int error) {
    std::lock_guard<std::mutex> lock(calls_lock);
    calls[name].next_error = error;
}

EXPORT uint64_t standin_calls(const char* name) {
    std::lock_guard<std::mutex> lock(calls_lock);
    return calls[name].count;
}

EXPORT uint64_t standin_blocking_calls_on_this_thread() { return blocking_calls; }

// As after a kernel's fault: the device runs nothing more, and every call fails.
EXPORT void standin_break_device(int device, int error) { contexts[device].sticky_error = error; }

EXPORT void standin_shift_clock(int64_t ns) { clock_offset += ns; }

EXPORT int cuInit(unsigned) {
    ENTER(NOTHING);
    return device_count() > 0 ? OK : NO_DEVICE;
}

EXPORT int cuDriverGetVersion(int* version) {
    const char* wanted = getenv("STANDIN_DRIVER_VERSION");
    *version = wanted ? atoi(wanted) : 12080;
    return OK;
}

EXPORT int cuGetErrorName(int error, const char** name) {
    switch (error) {
        case OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
        case NO_DEVICE: *name = "CUDA_ERROR_NO_DEVICE"; break;
        case 700: *name = "CUDA_ERROR_ILLEGAL_ADDRESS"; break;
        case 226: return *name = nullptr, INVALID_VALUE;
        default: *name = "CUDA_ERROR_OTHER";
    }
    return OK;
}

EXPORT int cuGetErrorString(int, const char** text) { return *text = "stand-in error", OK; }
EXPORT int cuDeviceGetCount(int* count) { return *count = device_count(), OK; }

EXPORT int cuDeviceGet(int* device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < device_count() ? OK : INVALID_DEVICE;
}

EXPORT int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "stand-in"), OK; }
EXPORT int cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, device + 1, 16), OK; }

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int) {
    switch (attribute) {
        case 1: *value = MAX_BLOCK_THREADS; break;
        case 16: *value = MULTIPROCESSORS; break;
        case 75: *value = 9; break;   // Compute capability: major,
        case 76: *value = 0; break;   // and minor.
        case 115: *value = 1; break;  // Memory pools.
        default: return INVALID_VALUE;
    }
    return OK;
}

EXPORT int cuDeviceCanAccessPeer(int* can, int device, int peer) { return *can = device != peer, OK; }

EXPORT int cuDevicePrimaryCtxRetain(Context** context, int device) {
    ENTER(NOTHING);
    return *context = &contexts[device], OK;
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
EXPORT int cuCtxGetCurrent(Context** context) { return *context = current_context(), OK; }
EXPORT int cuCtxSetCurrent(Context* context) { return context_stack[context_depth] = context, OK; }
EXPORT int cuCtxPushCurrent_v2(Context* context) { return context_stack[++context_depth] = context, OK; }
EXPORT int cuCtxGetId(Context* context, unsigned long long* id) { return *id = context->device + 1, OK; }

EXPORT int cuCtxPopCurrent_v2(Context** context) {
    if (context_depth == 0) return INVALID_CONTEXT;
    if (context) *context = current_context();
    return context_depth--, OK;
}

EXPORT int cuCtxGetDevice(int* device) {
    ENTER(CONTEXT);
    return *device = current_context()->device, OK;
}

EXPORT int cuCtxSynchronize() {
    ENTER(CONTEXT | NO_CAPTURE | BLOCKS);
    return wait_for_device(current_context()), OK;
}

EXPORT int cuCtxEnablePeerAccess(Context* peer, unsigned) {
    ENTER(CONTEXT);
    if (peer == current_context()) return INVALID_DEVICE;
    unsigned bit = 1u << peer->device;
    return current_context()->peers.fetch_or(bit) & bit ? PEER_ACCESS_ALREADY_ENABLED : OK;
}

struct Module {
    Context* context;
    std::string ptx;
};

struct Function {
    Context* context;
    const Kernel* kernel;
};

EXPORT int cuModuleLoadData(Module** module, const char* ptx) {
    ENTER(CONTEXT | NO_CAPTURE | BLOCKS);
    wait_for_device(current_context());
    return *module = new Module{current_context(), ptx}, OK;
}

EXPORT int cuModuleUnload(Module* module) { return delete module, OK; }

// The PTX must have the entry, although the CPU build of the same source is what runs.
EXPORT int cuModuleGetFunction(Function** function, Module* module, const char* name) {
    ENTER(CONTEXT);
    const Kernel* kernel = find_kernel(name);
    if (!kernel || module->ptx.find(".entry " + std::string(name) + "(") == std::string::npos) return NOT_FOUND;
    return *function = new Function{module->context, kernel}, OK;
}

EXPORT int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int, size_t) {
    ENTER(CONTEXT);
    return *blocks = 1, OK;
}

EXPORT int cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                          unsigned block_y, unsigned block_z, unsigned, void* stream, void** arguments, void**) {
    ENTER(CONTEXT);
    Context* context = current_context();
    if (function->context != context) return INVALID_HANDLE;
    if (!blocks || !threads || threads > 1024 || grid_y * grid_z * block_y * block_z != 1) return INVALID_VALUE;
    return enqueue(stream, [=, body = (*function->kernel)(arguments)] { run_grid(context, blocks, threads, body); });
}

}  // namespace standin
