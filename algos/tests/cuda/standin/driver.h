// A stand-in for the CUDA driver, for tests only. It runs the project's .cu files on the CPU.
//
// It takes the strict reading of CUDA wherever the documentation allows one: allocating, freeing
// and loading a module wait for the whole device, only so many blocks are resident, a query from
// the wrong thread invalidates a capture, and a kernel can reach only what its context has mapped.
// Its times, and the order in which its memory becomes visible, say nothing about a GPU's.
#pragma once
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Begins every entry point: counts the call and returns an injected or sticky error.
#define ENTER(needs)                                                    \
    if (int error = standin::enter(__func__, needs)) return error

namespace standin {

enum Result {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
};

enum Needs {
    NOTHING = 0,
    CONTEXT = 1,
    // The call is one that CUDA forbids while a capture is in progress.
    NO_CAPTURE = 2,
    // The call may wait for the GPU.
    BLOCKS = 4,
};

constexpr int MAX_DEVICES = 4;
constexpr int MULTIPROCESSORS = 16;
constexpr int MAX_BLOCK_THREADS = 16;

// One for each device: its primary context.
struct Context {
    int device;
    std::atomic<int> sticky_error;
    std::atomic<unsigned> peers;
    std::atomic<int> resident_blocks;
};

using Job = std::function<void()>;

// Copies a launch's arguments, as the driver does.
using Kernel = std::function<Job(void** arguments)>;

// Streams' threads outlive main(), so nothing they use is ever destroyed.
template <class T> T& immortal() { return *new T(); }

int enter(const char* name, int needs);
void count(const char* name);
Context* current_context();
uint64_t gpu_now();
int forbid_during_capture();
void wait_for_device(Context* context);
int enqueue(void* stream, Job job);
int wait_for_stream(void* stream);
const Kernel* find_kernel(const std::string& name);
void run_grid(Context* context, unsigned blocks, unsigned threads, const Job& body);

struct Range {
    uint64_t begin, end;
};
// The allocation around an address, if the context can reach it; else an empty range.
Range reachable_range(const Context* context, uint64_t address);

}  // namespace standin
