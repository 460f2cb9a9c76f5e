// A stand-in for NCCL, for tests only. Every op is sends and receives, a message is a file in a
// folder that the unique id names, and a group runs as one host function on the stand-in's stream.
//
// Like NCCL, it waits for ever for an absent peer, launches nothing until the outermost group ends,
// and lets an aborted op end as if it had finished. Its communicators are non-blocking: a thread
// sets one up, and launches each group, having connected to each peer at its first transfer.
// It ends the process if two threads make calls on a communicator at once.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

extern "C" int cuLaunchHostFunc(void* stream, void (*function)(void*), void* data);
extern "C" int cuCtxGetCurrent(void** context);
extern "C" int cuCtxPushCurrent_v2(void* context);

namespace {

enum Result { OK, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum Type { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, TYPES };
enum Reduction { SUM, PROD, MAX, MIN, AVG };
constexpr size_t WIDTH[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

using Bytes = std::string;
using Step = std::function<void()>;

struct Id {
    char folder[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

// Never freed, so that a use after its end can be reported.
struct Comm {
    std::string folder, name;
    int rank, size, splits;
    std::atomic<bool> ended;
    std::atomic<int> state;
    std::set<int> connected;
    std::map<std::string, int> sequence;
    std::mutex sequence_lock, in_call;
};

std::atomic<int> next_call_error, async_error, live_comms;

void misuse(const char* what) { fprintf(stderr, "stand-in NCCL: %s\n", what), abort(); }

std::unique_lock<std::mutex> enter(Comm* comm) {
    std::unique_lock lock(comm->in_call, std::try_to_lock);
    if (!lock) misuse("two calls on a communicator at once");
    if (comm->ended) misuse("a communicator was used after its end");
    return lock;
}

// The communicators are in progress until `work` returns their new state.
int in_background(std::set<Comm*> comms, std::function<int()> work) {
    void* context = nullptr;
    if (cuCtxGetCurrent(&context) || !context) return CUDA_ERROR;
    for (Comm* comm : comms) comm->state = IN_PROGRESS;
    std::thread([=] {
        int result = cuCtxPushCurrent_v2(context) ? CUDA_ERROR : work();
        for (Comm* comm : comms) comm->state = result;
    }).detach();
    return IN_PROGRESS;
}

// Collectives and transfers are matched apart.
std::string next_message(Comm* comm, char channel, int from, int to, char role) {
    std::string route = comm->name + "-" + channel + std::to_string(from) + "to" + std::to_string(to);
    std::lock_guard lock(comm->sequence_lock);
    return comm->folder + "/" + route + "-" + std::to_string(comm->sequence[route + role]++);
}

void put(Comm* comm, char channel, int to, const Bytes& bytes) {
    std::string path = next_message(comm, channel, comm->rank, to, 's');
    std::ofstream(path + ".part", std::ios::binary) << bytes;
    rename((path + ".part").c_str(), path.c_str());
}

// A message of the wrong size is never delivered, as a mismatch hangs NCCL.
Bytes get(Comm* comm, char channel, int from, size_t bytes) {
    std::string path = next_message(comm, channel, from, comm->rank, 'r');
    for (struct stat file; stat(path.c_str(), &file) != 0 || size_t(file.st_size) != bytes; usleep(200)) {
        if (comm->ended) return Bytes(bytes, '\xee');
    }
    std::ifstream file(path, std::ios::binary);
    Bytes message(std::istreambuf_iterator<char>(file), {});
    return unlink(path.c_str()), message;
}

void put_all(Comm* comm, const Bytes& bytes) {
    for (int rank = 0; rank < comm->size; rank++) put(comm, 'c', rank, bytes);
}

Bytes get_all(Comm* comm, size_t bytes) {
    Bytes all;
    for (int rank = 0; rank < comm->size; rank++) all += get(comm, 'c', rank, bytes);
    return all;
}

template <class T> void reduce_as(Bytes& all, size_t count, int ranks, int reduction) {
    T* total = reinterpret_cast<T*>(all.data());
    for (size_t i = 0; i < count; i++) {
        for (int rank = 1; rank < ranks; rank++) {
            T a = total[i], b = total[rank * count + i];
            total[i] = reduction == PROD ? a * b : reduction == MAX ? std::max(a, b) : reduction == MIN ? std::min(a, b) : a + b;
        }
        if (reduction == AVG) total[i] /= ranks;
    }
}

Bytes get_reduced(Comm* comm, size_t count, int type, int reduction) {
    static constexpr decltype(&reduce_as<int>) REDUCE[] = {
        reduce_as<int8_t>, reduce_as<uint8_t>, reduce_as<int32_t>, reduce_as<uint32_t>, reduce_as<int64_t>,
        reduce_as<uint64_t>, nullptr, reduce_as<float>, reduce_as<double>};
    Bytes all = get_all(comm, count * WIDTH[type]);
    REDUCE[type](all, count, comm->size, reduction);
    return all;
}

// All of a group's sends go out before any of its receives.
struct Launch {
    std::vector<Step> sends, receives;
};
thread_local std::map<void*, Launch> group;
thread_local std::set<Comm*> group_comms;
thread_local std::vector<std::pair<Comm*, int>> new_peers;
thread_local int depth;

void run(void* data) {
    for (Step& step : static_cast<Launch*>(data)->sends) step();
    for (Step& step : static_cast<Launch*>(data)->receives) step();
}

int launch_group() {
    return in_background(std::exchange(group_comms, {}), [launches = std::exchange(group, {}), peers = std::exchange(new_peers, {})] {
        for (auto [comm, peer] : peers) put(comm, 'k', peer, "!");
        for (auto [comm, peer] : peers) {
            get(comm, 'k', peer, 1);
            if (comm->ended) return INTERNAL_ERROR;
        }
        for (auto& [stream, launch] : launches) {
            if (cuLaunchHostFunc(stream, run, new Launch(launch))) return CUDA_ERROR;
        }
        return OK;
    });
}

int add(Comm* comm, void* stream, int type, bool reduces, Step send, Step receive, int peer = -1) {
    auto call = enter(comm);
    if (comm->state != OK) return INVALID_ARGUMENT;
    if (int error = next_call_error.exchange(0)) return error;
    // The stand-in does no arithmetic on 16-bit floats.
    if (type < 0 || type >= TYPES || (reduces && (type == F16 || type == BF16))) return INVALID_ARGUMENT;
    group_comms.insert(comm);
    if (peer >= 0 && comm->connected.insert(peer).second) new_peers.emplace_back(comm, peer);
    if (send) group[stream].sends.push_back(send);
    if (receive) group[stream].receives.push_back(receive);
    return depth == 0 ? launch_group() : OK;
}

std::string membership(Comm* comm) { return comm->folder + "/" + comm->name + "-member" + std::to_string(comm->rank); }

int join(Comm* comm) {
    std::ofstream{membership(comm)};
    put_all(comm, "!");
    return get_all(comm, 1), OK;
}

int end(Comm* comm) {
    auto call = enter(comm);
    comm->ended = true;
    while (comm->state == IN_PROGRESS) usleep(200);
    live_comms--;
    unlink(membership(comm).c_str());
    return rmdir(comm->folder.c_str()), OK;
}

}  // namespace

EXPORT void standin_fail_next_nccl_call(int error) { next_call_error = error; }
EXPORT void standin_set_nccl_async_error(int error) { async_error = error; }
EXPORT int standin_live_nccl_comms() { return live_comms; }

EXPORT int ncclGetVersion(int* version) { return *version = 22700, OK; }
EXPORT const char* ncclGetErrorString(int result) { return result == REMOTE_ERROR ? "remote process exited" : "stand-in error"; }
EXPORT const char* ncclGetLastError(Comm*) { return ""; }
EXPORT int ncclGroupStart() { return depth++, OK; }
EXPORT int ncclGroupEnd() { return --depth == 0 ? launch_group() : OK; }
EXPORT int ncclCommDestroy(Comm* comm) { return end(comm); }
EXPORT int ncclCommAbort(Comm* comm) { return end(comm); }
EXPORT int ncclCommGetAsyncError(Comm* comm, int* error) { return enter(comm), *error = async_error ? async_error : comm->state, OK; }

EXPORT int ncclGetUniqueId(Id* id) {
    *id = {};
    snprintf(id->folder, sizeof id->folder, "%s/XXXXXX", STANDIN_MESSAGES);
    mkdir(STANDIN_MESSAGES, 0700);
    return mkdtemp(id->folder) ? OK : SYSTEM_ERROR;
}

EXPORT int ncclCommInitRankConfig(Comm** made, int size, Id id, int rank, Config* config) {
    if (config->magic != 0xcafebeef || config->blocking != 0) return INVALID_ARGUMENT;
    Comm* comm = *made = new Comm{id.folder, "world", rank, size};
    return live_comms++, in_background({comm}, [=] { return join(comm); });
}

EXPORT int ncclCommSplit(Comm* comm, int color, int key, Comm** made, void*) {
    auto call = enter(comm);
    return in_background({comm}, [=] {
        int wish[2] = {color, key}, rank = 0, size = 0;
        put_all(comm, Bytes((char*)wish, sizeof wish));
        Bytes all = get_all(comm, sizeof wish);
        for (int other = 0; other < comm->size; other++) {
            memcpy(wish, &all[other * sizeof wish], sizeof wish);
            if (wish[0] == color) size++, rank += std::pair(wish[1], other) < std::pair(key, comm->rank);
        }
        std::string name = comm->name + "." + std::to_string(comm->splits++) + "." + std::to_string(color);
        if (color < 0 || comm->ended) return OK;
        Comm* part = new Comm{comm->folder, name, rank, size};
        live_comms++, in_background({part}, [=] { return join(part); });
        return __atomic_store_n(made, part, __ATOMIC_RELEASE), OK;
    });
}

EXPORT int ncclAllGather(char* in, char* out, size_t count, int type, Comm* comm, void* stream) {
    return add(comm, stream, type, false, [=] { put_all(comm, Bytes(in, count * WIDTH[type])); },
               [=] { get_all(comm, count * WIDTH[type]).copy(out, Bytes::npos); });
}

EXPORT int ncclReduce(char* in, char* out, size_t count, int type, int reduction, int root, Comm* comm, void* stream) {
    return add(comm, stream, type, true, [=] { put_all(comm, Bytes(in, count * WIDTH[type])); },
               [=] { get_reduced(comm, count, type, reduction).copy(out, root == comm->rank ? count * WIDTH[type] : 0); });
}

EXPORT int ncclAllReduce(char* in, char* out, size_t count, int type, int reduction, Comm* comm, void* stream) {
    return ncclReduce(in, out, count, type, reduction, comm->rank, comm, stream);
}

EXPORT int ncclReduceScatter(char* in, char* out, size_t count, int type, int reduction, Comm* comm, void* stream) {
    return add(comm, stream, type, true, [=] { put_all(comm, Bytes(in, comm->size * count * WIDTH[type])); }, [=] {
        size_t bytes = count * WIDTH[type];
        get_reduced(comm, comm->size * count, type, reduction).copy(out, bytes, comm->rank * bytes);
    });
}

EXPORT int ncclBroadcast(char* in, char* out, size_t count, int type, int root, Comm* comm, void* stream) {
    return add(comm, stream, type, false, [=] { if (root == comm->rank) put_all(comm, Bytes(in, count * WIDTH[type])); },
               [=] { get(comm, 'c', root, count * WIDTH[type]).copy(out, Bytes::npos); });
}

EXPORT int ncclSend(char* in, size_t count, int type, int peer, Comm* comm, void* stream) {
    return add(comm, stream, type, false, [=] { put(comm, 'p', peer, Bytes(in, count * WIDTH[type])); }, nullptr, peer);
}

EXPORT int ncclRecv(char* out, size_t count, int type, int peer, Comm* comm, void* stream) {
    return add(comm, stream, type, false, nullptr, [=] { get(comm, 'p', peer, count * WIDTH[type]).copy(out, Bytes::npos); }, peer);
}
