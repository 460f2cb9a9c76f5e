// collscope's C++17 API: owning handles over collscope.h, which documents what each call does.
// The manual is docs/guides/embed-c.md.
//
// An empty Comm, Op, Group or GpuTimer does nothing, so no call site needs a test for null.
// An exception that a reporter or a hook throws is caught, and goes no further.

#ifndef COLLSCOPE_HPP
#define COLLSCOPE_HPP

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "collscope.h"

// This line of the source, interned the first time that it runs.
#define COLLSCOPE_HERE                                                                    \
  ([](const char* collscope_function_) noexcept {                                         \
    static const collscope_call_site site =                                               \
        collscope_call_site_new(__FILE__, __LINE__, collscope_function_);                 \
    return site;                                                                          \
  }(__func__))

namespace collscope {

// A struct of the C API, zeroed and with its size set.
template <typename Struct>
Struct blank() noexcept {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

namespace detail {

template <auto destroy>
struct Deleter {
  template <typename T>
  void operator()(T* handle) const noexcept { destroy(handle); }
};

template <typename T, auto destroy>
using Handle = std::unique_ptr<T, Deleter<destroy>>;

template <typename Function, typename... Arguments>
void call(Function& function, Arguments&&... arguments) noexcept {
  if (!function) return;
#ifdef __cpp_exceptions
  try {
    function(std::forward<Arguments>(arguments)...);
  } catch (...) {
  }
#else
  function(std::forward<Arguments>(arguments)...);
#endif
}

}  // namespace detail

// The name of an algorithm, or a tag. Make it `static` where the text is fixed.
struct Label {
  explicit Label(std::string_view text) noexcept : id(collscope_label_new(text.data(), text.size())) {}
  collscope_label id;
};

// Ops that are issued as one batch. The batch ends with this object.
class Group {
 public:
  Group() noexcept : handle_(collscope_group_start()) {}
  const collscope_group* get() const noexcept { return handle_.get(); }

 private:
  detail::Handle<collscope_group, collscope_group_end> handle_;
};

// What an op does: OpArgs(COLLSCOPE_ALLREDUCE, count, COLLSCOPE_F32).algo(ring).at(COLLSCOPE_HERE)
struct OpArgs {
  OpArgs(collscope_kind kind, uint64_t count, collscope_dtype dtype) noexcept {
    c.kind = kind;
    c.count = count;
    c.dtype = dtype;
  }

  OpArgs& reduction(collscope_reduction value) noexcept { return set(c.reduction, value); }
  OpArgs& peer(uint32_t rank) noexcept { return set(c.peer, rank); }
  OpArgs& algo(Label label) noexcept { return set(c.algo, label.id); }
  OpArgs& tag(Label label) noexcept { return set(c.tag, label.id); }
  OpArgs& at(collscope_call_site site) noexcept { return set(c.call_site, site); }
  OpArgs& in(const Group& group) noexcept { return set(c.group, group.get()); }
  OpArgs& issued_at(uint64_t ns) noexcept { return set(c.issued_at_ns, ns); }
  OpArgs& timeout(std::chrono::milliseconds time) noexcept {
    return set(c.timeout_ms, static_cast<uint32_t>(std::min<int64_t>(time.count(), UINT32_MAX)));
  }
  OpArgs& peer_counts(const size_t* send, const size_t* recv) noexcept {
    return set(c.send_counts, send).set(c.recv_counts, recv);
  }
  OpArgs& op_count(uint64_t count) noexcept {
    return set(c.op_count, count).flag(COLLSCOPE_OP_HAS_OP_COUNT);
  }
  OpArgs& stream(const void* stream) noexcept {
    return set(c.stream, uint64_t{reinterpret_cast<uintptr_t>(stream)}).flag(COLLSCOPE_OP_HAS_STREAM);
  }
  OpArgs& force_trace() noexcept { return flag(COLLSCOPE_OP_FORCE_TRACE); }
  OpArgs& unmatched() noexcept { return flag(COLLSCOPE_OP_UNMATCHED); }

  collscope_op_args c = blank<collscope_op_args>();

 private:
  template <typename T>
  OpArgs& set(T& field, T value) noexcept {
    field = value;
    return *this;
  }
  OpArgs& flag(uint16_t bit) noexcept { return set(c.flags, static_cast<uint16_t>(c.flags | bit)); }
};

// Ends a phase when it goes out of scope.
class [[nodiscard]] PhaseScope {
 public:
  PhaseScope(collscope_op op, collscope_phase phase) noexcept : op_(op), phase_(phase) {
    collscope_op_start_phase(op, phase);
  }
  PhaseScope(const PhaseScope&) = delete;
  PhaseScope& operator=(const PhaseScope&) = delete;
  ~PhaseScope() { collscope_op_end_phase(op_, phase_); }

 private:
  collscope_op op_;
  collscope_phase phase_;
};

// An op in flight. One that is destroyed or assigned over before it has ended is recorded as
// failed, which covers early returns and exceptions.
class [[nodiscard]] Op {
 public:
  Op() noexcept = default;
  explicit Op(collscope_op op) noexcept : op_(op) {}
  Op(Op&& other) noexcept : op_(other.release()) {}
  Op& operator=(Op&& other) noexcept {
    Op earlier(std::exchange(op_, other.release()));
    return *this;
  }
  ~Op() {
    if (op_ != 0) fail(0, "the op was left before it had finished");
  }

  collscope_op get() const noexcept { return op_; }
  collscope_op release() noexcept { return std::exchange(op_, 0); }
  bool is_traced() const noexcept { return ::collscope_op_is_traced(op_); }
  // For COLLSCOPE_IF_TRACED.
  friend bool collscope_op_is_traced(const Op& op) noexcept { return op.is_traced(); }
  uint64_t seq() const noexcept { return collscope_op_seq(op_); }
  collscope_result result() const noexcept { return collscope_op_result(op_); }

  void started() noexcept { collscope_op_started(op_); }
  void start_phase(collscope_phase phase) noexcept { collscope_op_start_phase(op_, phase); }
  void end_phase(collscope_phase phase) noexcept { collscope_op_end_phase(op_, phase); }
  PhaseScope phase(collscope_phase phase) noexcept { return {op_, phase}; }
  void waiting_on(uint32_t rank) noexcept { collscope_op_waiting_on(op_, rank); }
  void not_waiting() noexcept { collscope_op_not_waiting(op_); }
  void set_algo(Label algo) noexcept { collscope_op_set_algo(op_, algo.id); }
  void drop_sample() noexcept { collscope_op_drop_sample(op_); }

  collscope_result finish() noexcept { return collscope_op_finish(release()); }
  collscope_result finish(const collscope_timing& timing) noexcept {
    return collscope_op_finish_timed(release(), &timing);
  }
  collscope_result finish_observed() noexcept { return collscope_op_finish_observed(release()); }
  collscope_result fail(int32_t code, const char* message = nullptr,
                        collscope_result result = COLLSCOPE_COMM_ERROR) noexcept {
    return collscope_op_fail(release(), result, code, message);
  }
  collscope_result refuse(int32_t code) noexcept { return collscope_op_refuse(release(), code); }
  void abandon() noexcept { collscope_op_abandon(release()); }

 private:
  collscope_op op_ = 0;
};

// What identifies a communicator. Set the options that have no method here in `c`.
struct CommArgs {
  CommArgs(const char* library, uint64_t id, uint32_t rank, uint32_t size) noexcept {
    c.library = library;
    c.id = id;
    c.rank = rank;
    c.size = size;
  }

  CommArgs& name(const char* name) noexcept {
    c.name = name;
    return *this;
  }
  CommArgs& device(uint32_t device) noexcept {
    c.device = device;
    return flag(COLLSCOPE_COMM_HAS_DEVICE);
  }
  CommArgs& global_rank(uint32_t rank) noexcept {
    c.global_rank = rank;
    return flag(COLLSCOPE_COMM_HAS_GLOBAL_RANK);
  }
  CommArgs& sampling_weight(int64_t weight) noexcept {
    c.sampling_weight = weight;
    return flag(COLLSCOPE_COMM_HAS_SAMPLING_WEIGHT);
  }
  CommArgs& sample_counter(const uint64_t* counter) noexcept {
    c.sample_counter = counter;
    return *this;
  }
  CommArgs& timeout(std::chrono::milliseconds time) noexcept {
    c.timeout_ms = static_cast<uint64_t>(time.count());
    return *this;
  }

  collscope_comm_args c = blank<collscope_comm_args>();

 private:
  CommArgs& flag(uint32_t bit) noexcept {
    c.flags |= bit;
    return *this;
  }
};

// Any of these may be empty.
struct Hooks {
  std::function<void(const collscope_op_info&)> op_begin;
  std::function<void(const collscope_op_info&, collscope_phase)> phase_start;
  std::function<void(const collscope_op_info&, collscope_phase)> phase_end;
  std::function<void(const collscope_op_info&, collscope_result)> op_end;
};

using Reporter = std::function<void(const collscope_sample&)>;

// One rank's part in a communicator. Pass `get()` to the C functions that have no method here.
class Comm {
 public:
  Comm() noexcept = default;
  explicit Comm(const CommArgs& args) noexcept : handle_(collscope_comm_create(&args.c)) {}

  const collscope_comm* get() const noexcept { return handle_.get(); }
  explicit operator bool() const noexcept { return handle_ != nullptr; }

  Op begin(const OpArgs& args) const noexcept { return Op(collscope_op_begin(get(), &args.c)); }
  void set_step(uint64_t step) const noexcept { collscope_comm_set_step(get(), step); }
  void set_force_trace(bool on) const noexcept { collscope_comm_set_force_trace(get(), on); }
  void report_error(int32_t code, const char* message) const noexcept {
    collscope_comm_report_error(get(), code, message);
  }

  std::optional<collscope_failure> failure() const noexcept {
    auto first = blank<collscope_failure>();
    return collscope_comm_failure(get(), &first) ? std::optional(first) : std::nullopt;
  }

  std::optional<collscope_sample> last_sample() const noexcept {
    auto last = blank<collscope_sample>();
    return collscope_comm_last_sample(get(), &last) ? std::optional(last) : std::nullopt;
  }

  void add_reporter(Reporter reporter) const {
    auto c = blank<collscope_reporter>();
    c.user = new Reporter(std::move(reporter));
    c.report = [](void* user, const collscope_sample* sample) {
      detail::call(*static_cast<Reporter*>(user), *sample);
    };
    c.destroy = [](void* user) { delete static_cast<Reporter*>(user); };
    collscope_comm_add_reporter(get(), &c);
  }

  void add_hooks(Hooks hooks) const {
    using Info = const collscope_op_info*;
    auto c = blank<collscope_hooks>();
    c.user = new Hooks(std::move(hooks));
    c.op_begin = [](void* user, Info op) { detail::call(static_cast<Hooks*>(user)->op_begin, *op); };
    c.phase_start = [](void* user, Info op, collscope_phase phase) {
      detail::call(static_cast<Hooks*>(user)->phase_start, *op, phase);
    };
    c.phase_end = [](void* user, Info op, collscope_phase phase) {
      detail::call(static_cast<Hooks*>(user)->phase_end, *op, phase);
    };
    c.op_end = [](void* user, Info op, collscope_result result) {
      detail::call(static_cast<Hooks*>(user)->op_end, *op, result);
    };
    c.destroy = [](void* user) { delete static_cast<Hooks*>(user); };
    collscope_comm_add_hooks(get(), &c);
  }

 private:
  detail::Handle<collscope_comm, collscope_comm_destroy> handle_;
};

// An op whose launch is under way. Destroyed before `end`, it is recorded as failed.
class [[nodiscard]] GpuOp {
 public:
  GpuOp(const collscope_gpu_timer* timer, collscope_gpu_op op) noexcept : timer_(timer), op_(op) {}
  GpuOp(GpuOp&& other) noexcept : timer_(other.timer_), op_(std::exchange(other.op_, 0)) {}
  ~GpuOp() {
    if (op_ != 0) fail(0, "the op was left before it was launched");
  }

  void end() noexcept { collscope_gpu_end(timer_, std::exchange(op_, 0)); }
  void fail(int32_t code, const char* message = nullptr) noexcept {
    collscope_gpu_fail(timer_, std::exchange(op_, 0), code, message);
  }

 private:
  const collscope_gpu_timer* timer_;
  collscope_gpu_op op_;
};

// Times ops on the streams of the current CUDA context. The communicator must outlive it.
class GpuTimer {
 public:
  GpuTimer() noexcept = default;
  explicit GpuTimer(const Comm& comm) noexcept : handle_(collscope_gpu_timer_create(comm.get())) {}

  explicit operator bool() const noexcept { return handle_ != nullptr; }
  GpuOp begin(const OpArgs& args, void* stream) const noexcept {
    return {handle_.get(), collscope_gpu_begin(handle_.get(), &args.c, stream)};
  }

 private:
  detail::Handle<collscope_gpu_timer, collscope_gpu_timer_destroy> handle_;
};

}  // namespace collscope

#endif
