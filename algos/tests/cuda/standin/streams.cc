// Streams, events and graphs. A stream is a thread that runs jobs in order.
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "driver.h"

namespace standin {

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Graph {
    std::vector<Job> jobs;
};

struct Capture {
    Graph graph;
    CaptureMode mode;
    std::thread::id thread;
    bool invalidated;
};

struct Stream {
    Context* context;
    std::deque<Job> jobs;
    uint64_t enqueued = 0, done = 0;
    std::unique_ptr<Capture> capture;
    bool destroyed = false;
    std::condition_variable has_work, progressed;
};

using Lock = std::unique_lock<std::mutex>;
// Guards every stream and event.
static auto& streams_lock = immortal<std::mutex>();
static auto& streams = immortal<std::map<void*, std::shared_ptr<Stream>>>();
static Stream* default_streams[MAX_DEVICES];
static thread_local CaptureMode thread_mode = GLOBAL;

static void serve(std::shared_ptr<Stream> stream) {
    Lock lock(streams_lock);
    for (;;) {
        stream->has_work.wait(lock, [&] { return !stream->jobs.empty() || stream->destroyed; });
        if (stream->jobs.empty()) break;
        Job job = std::move(stream->jobs.front());
        stream->jobs.pop_front();
        lock.unlock();
        if (!stream->context->sticky_error) job();
        lock.lock();
        stream->done++;
        stream->progressed.notify_all();
    }
    streams.erase(stream.get());
}

static Stream* create_stream() {
    auto stream = std::make_shared<Stream>();
    stream->context = current_context();
    std::thread(serve, stream).detach();
    return (streams[stream.get()] = stream).get();
}

// Null for a handle that is stale, or from another context.
static Stream* resolve(void* handle) {
    if (uintptr_t(handle) <= 2) {
        Stream*& stream = default_streams[current_context()->device];
        return stream ? stream : stream = create_stream();
    }
    auto found = streams.find(handle);
    bool usable = found != streams.end() && !found->second->destroyed && found->second->context == current_context();
    return usable ? found->second.get() : nullptr;
}

#define LOCK_STREAM(handle)            \
    Lock lock(streams_lock);           \
    Stream* stream = resolve(handle);  \
    if (!stream) return INVALID_HANDLE

static int push(Stream* stream, Job job) {
    if (stream->capture) {
        if (stream->capture->invalidated) return CAPTURE_INVALIDATED;
        return stream->capture->graph.jobs.push_back(std::move(job)), OK;
    }
    stream->jobs.push_back(std::move(job));
    stream->enqueued++;
    stream->has_work.notify_one();
    return OK;
}

int enqueue(void* handle, Job job) {
    LOCK_STREAM(handle);
    return push(stream, std::move(job));
}

int wait_for_stream(void* handle) {
    LOCK_STREAM(handle);
    if (stream->capture) return stream->capture->invalidated = true, CAPTURE_UNSUPPORTED;
    stream->progressed.wait(lock, [stream, goal = stream->enqueued] { return stream->done >= goal; });
    return stream->context->sticky_error;
}

void wait_for_device(Context* context) {
    Lock lock(streams_lock);
    std::vector<std::pair<std::shared_ptr<Stream>, uint64_t>> goals;
    for (auto& [handle, stream] : streams) {
        if (stream->context == context) goals.push_back({stream, stream->enqueued});
    }
    for (auto& goal : goals) goal.first->progressed.wait(lock, [&] { return goal.first->done >= goal.second; });
}

int forbid_during_capture() {
    if (thread_mode == RELAXED) return OK;
    Lock lock(streams_lock);
    int result = OK;
    for (auto& [handle, stream] : streams) {
        Capture* capture = stream->capture.get();
        if (!capture || capture->mode == RELAXED) continue;
        if (capture->thread == std::this_thread::get_id() || (capture->mode == GLOBAL && thread_mode == GLOBAL)) {
            capture->invalidated = true;
            result = CAPTURE_UNSUPPORTED;
        }
    }
    return result;
}

EXPORT int cuThreadExchangeStreamCaptureMode(CaptureMode* mode) { return std::swap(*mode, thread_mode), OK; }

EXPORT int cuStreamCreate(Stream** stream, unsigned) {
    ENTER(CONTEXT);
    Lock lock(streams_lock);
    return *stream = create_stream(), OK;
}

EXPORT int cuStreamDestroy_v2(void* handle) {
    ENTER(CONTEXT);
    LOCK_STREAM(handle);
    stream->destroyed = true;
    return stream->has_work.notify_one(), OK;
}

EXPORT int cuStreamSynchronize(void* handle) {
    ENTER(CONTEXT | NO_CAPTURE | BLOCKS);
    return wait_for_stream(handle);
}

EXPORT int cuStreamQuery(void* handle) {
    ENTER(CONTEXT | NO_CAPTURE);
    LOCK_STREAM(handle);
    if (stream->capture) return stream->capture->invalidated = true, CAPTURE_UNSUPPORTED;
    return stream->done == stream->enqueued ? OK : NOT_READY;
}

EXPORT int cuLaunchHostFunc(void* handle, void (*function)(void*), void* data) {
    ENTER(CONTEXT);
    return enqueue(handle, [=] { function(data); });
}

using Time = std::shared_ptr<std::atomic<uint64_t>>;

struct Event {
    Context* context;
    bool timed, captured;
    Time time;  // Null before the first record; 0 until the stream gets there.
};

EXPORT int cuEventCreate(Event** event, unsigned flags) {
    ENTER(CONTEXT);
    return *event = new Event{current_context(), !(flags & 2), false, nullptr}, OK;
}

EXPORT int cuEventDestroy_v2(Event* event) { return delete event, OK; }

EXPORT int cuEventRecord(Event* event, void* handle) {
    ENTER(CONTEXT);
    LOCK_STREAM(handle);
    if (event->context != stream->context) return INVALID_HANDLE;
    if (event->timed) count("timed record");
    event->captured = bool(stream->capture);
    event->time = std::make_shared<std::atomic<uint64_t>>(0);
    return push(stream, [time = event->time] { *time = gpu_now(); });
}

EXPORT int cuEventQuery(Event* event) {
    ENTER(CONTEXT | NO_CAPTURE);
    Lock lock(streams_lock);
    if (event->captured) return CAPTURED_EVENT;
    return event->time && *event->time == 0 ? NOT_READY : OK;
}

EXPORT int cuEventSynchronize(Event* event) {
    ENTER(CONTEXT | NO_CAPTURE | BLOCKS);
    int result;
    while ((result = cuEventQuery(event)) == NOT_READY) usleep(50);
    return result;
}

EXPORT int cuEventElapsedTime(float* ms, Event* start, Event* end) {
    ENTER(CONTEXT | NO_CAPTURE);
    Lock lock(streams_lock);
    if (start->captured || end->captured) return CAPTURED_EVENT;
    if (!start->time || !end->time || !start->timed || !end->timed) return INVALID_HANDLE;
    if (*start->time == 0 || *end->time == 0) return NOT_READY;
    return *ms = int64_t(*end->time - *start->time) / 1e6, OK;
}

EXPORT int cuStreamWaitEvent(void* handle, Event* event, unsigned) {
    ENTER(CONTEXT);
    LOCK_STREAM(handle);
    if (!event->time) return OK;
    if (bool(stream->capture) != event->captured) return CAPTURE_ISOLATION;
    return push(stream, [time = event->time, context = stream->context] {
        while (*time == 0 && !context->sticky_error) usleep(50);
    });
}

EXPORT int cuStreamIsCapturing(void* handle, int* status) {
    ENTER(CONTEXT);
    LOCK_STREAM(handle);
    return *status = stream->capture ? 1 + stream->capture->invalidated : 0, OK;
}

EXPORT int cuStreamBeginCapture_v2(void* handle, CaptureMode mode) {
    ENTER(CONTEXT);
    LOCK_STREAM(handle);
    if (stream->capture) return ILLEGAL_STATE;
    return stream->capture.reset(new Capture{{}, mode, std::this_thread::get_id(), false}), OK;
}

EXPORT int cuStreamEndCapture(void* handle, Graph** graph) {
    ENTER(CONTEXT);
    LOCK_STREAM(handle);
    std::unique_ptr<Capture> capture = std::move(stream->capture);
    if (!capture) return ILLEGAL_STATE;
    if (capture->invalidated) return *graph = nullptr, CAPTURE_INVALIDATED;
    return *graph = new Graph(std::move(capture->graph)), OK;
}

EXPORT int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
    ENTER(CONTEXT);
    return *executable = new Graph(*graph), OK;
}

EXPORT int cuGraphLaunch(Graph* executable, void* handle) {
    ENTER(CONTEXT);
    LOCK_STREAM(handle);
    for (const Job& job : executable->jobs) push(stream, job);
    return OK;
}

EXPORT int cuGraphUpload(Graph*, void*) { return OK; }
EXPORT int cuGraphExecDestroy(Graph* executable) { return delete executable, OK; }
EXPORT int cuGraphDestroy(Graph* graph) { return delete graph, OK; }

}  // namespace standin
