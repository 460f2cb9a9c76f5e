// Device memory is a memfd, which also gives IPC. It starts as 0xff, so that nothing relies on zeros.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "driver.h"

namespace standin {

enum Kind { PLAIN, POOLED, PINNED, IMPORTED };

struct Allocation {
    Kind kind;
    Context* context;
    size_t bytes;
    int fd;
};

struct IpcHandle {
    int pid, fd;
    size_t bytes;
    char unused[48];
};

static auto& memory_lock = immortal<std::mutex>();
static auto& allocations = immortal<std::map<uint64_t, Allocation>>();

Range reachable_range(const Context* context, uint64_t address) {
    std::lock_guard<std::mutex> lock(memory_lock);
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return {};
    auto& [begin, found] = *std::prev(after);
    bool by_peer_access = found.kind == PLAIN && context->peers >> found.context->device & 1;
    bool reachable = found.context == context || found.kind == PINNED || by_peer_access;
    return reachable && address < begin + found.bytes ? Range{begin, begin + found.bytes} : Range{};
}

static bool holds(uint64_t address, size_t bytes) {
    return bytes == 0 || address + bytes <= reachable_range(current_context(), address).end;
}

static int map(uint64_t* address, Kind kind, int fd, size_t bytes) {
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) return close(fd), OUT_OF_MEMORY;
    if (kind != IMPORTED) memset(mapped, 0xff, bytes);
    if (kind != PLAIN) close(fd), fd = -1;
    std::lock_guard<std::mutex> lock(memory_lock);
    allocations[*address = uint64_t(mapped)] = {kind, current_context(), bytes, fd};
    return OK;
}

static int allocate(uint64_t* address, Kind kind, size_t bytes) {
    if (bytes == 0) return INVALID_VALUE;
    if (bytes > 1ull << 32) return OUT_OF_MEMORY;
    int fd = memfd_create("standin", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, bytes) != 0) return close(fd), OUT_OF_MEMORY;
    return map(address, kind, fd, bytes);
}

static int release(uint64_t address, Kind kind) {
    std::lock_guard<std::mutex> lock(memory_lock);
    auto found = allocations.find(address);
    if (found == allocations.end() || found->second.kind != kind) return INVALID_VALUE;
    munmap((void*)address, found->second.bytes);
    if (found->second.fd >= 0) close(found->second.fd);
    return allocations.erase(found), OK;
}

EXPORT uint64_t standin_device_bytes() {
    std::lock_guard<std::mutex> lock(memory_lock);
    uint64_t bytes = 0;
    for (auto& entry : allocations) bytes += entry.second.kind == PINNED ? 0 : entry.second.bytes;
    return bytes;
}

#define ENTER_AND_WAIT()                  \
    ENTER(CONTEXT | NO_CAPTURE | BLOCKS); \
    wait_for_device(current_context())

EXPORT int cuMemAlloc_v2(uint64_t* address, size_t bytes) {
    ENTER_AND_WAIT();
    return allocate(address, PLAIN, bytes);
}

EXPORT int cuMemFree_v2(uint64_t address) {
    ENTER_AND_WAIT();
    return release(address, PLAIN);
}

EXPORT int cuMemHostAlloc(uint64_t* address, size_t bytes, unsigned) {
    ENTER_AND_WAIT();
    return allocate(address, PINNED, bytes);
}

EXPORT int cuMemFreeHost(uint64_t address) {
    ENTER_AND_WAIT();
    return release(address, PINNED);
}

EXPORT int cuMemHostGetDevicePointer_v2(uint64_t* device, uint64_t host, unsigned) {
    ENTER(CONTEXT);
    return *device = host, OK;
}

EXPORT int cuMemAllocAsync(uint64_t* address, size_t bytes, void*) {
    ENTER(CONTEXT);
    return allocate(address, POOLED, bytes);
}

EXPORT int cuMemFreeAsync(uint64_t address, void* stream) {
    ENTER(CONTEXT);
    return enqueue(stream, [=] { release(address, POOLED); });
}

EXPORT int cuIpcGetMemHandle(IpcHandle* handle, uint64_t address) {
    ENTER(CONTEXT);
    std::lock_guard<std::mutex> lock(memory_lock);
    auto found = allocations.find(address);
    if (found == allocations.end() || found->second.kind != PLAIN) return INVALID_VALUE;
    return *handle = {getpid(), found->second.fd, found->second.bytes, {}}, OK;
}

EXPORT int cuIpcOpenMemHandle_v2(uint64_t* address, IpcHandle handle, unsigned) {
    ENTER_AND_WAIT();
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    std::string path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd);
    int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    return fd < 0 ? INVALID_HANDLE : map(address, IMPORTED, fd, handle.bytes);
}

EXPORT int cuIpcCloseMemHandle(uint64_t address) {
    ENTER_AND_WAIT();
    return release(address, IMPORTED);
}

EXPORT int cuMemsetD8Async(uint64_t to, unsigned char value, size_t bytes, void* stream) {
    ENTER(CONTEXT);
    if (!holds(to, bytes)) return INVALID_VALUE;
    return enqueue(stream, [=] { memset((void*)to, value, bytes); });
}

// Host memory is taken to be pageable: it is read at the call, and written before the call returns.
EXPORT int cuMemcpyHtoDAsync_v2(uint64_t to, const char* from, size_t bytes, void* stream) {
    ENTER(CONTEXT);
    if (!holds(to, bytes)) return INVALID_VALUE;
    return enqueue(stream, [to, data = std::string(from, bytes)] { memcpy((void*)to, data.data(), data.size()); });
}

EXPORT int cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t bytes, void* stream) {
    ENTER(CONTEXT | BLOCKS);
    if (!holds(from, bytes)) return INVALID_VALUE;
    if (int error = enqueue(stream, [=] { memcpy(to, (void*)from, bytes); })) return error;
    return wait_for_stream(stream);
}

EXPORT int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes, void* stream) {
    ENTER(CONTEXT);
    if (!holds(to, bytes) || !holds(from, bytes)) return INVALID_VALUE;
    return enqueue(stream, [=] { memmove((void*)to, (void*)from, bytes); });
}

EXPORT int cuStreamWriteValue32_v2(void* stream, uint64_t to, uint32_t value, unsigned) {
    ENTER(CONTEXT);
    if (!holds(to, sizeof value)) return INVALID_VALUE;
    return enqueue(stream, [=] { __atomic_store_n((uint32_t*)to, value, __ATOMIC_RELEASE); });
}

}  // namespace standin
