// The C API and its C++ wrapper.

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <collscope.hpp>
#include <string>
#include <thread>
#include <vector>

#include "check.h"

using namespace collscope;
using namespace std::chrono_literals;

const OpArgs kBarrier(COLLSCOPE_BARRIER, 0, COLLSCOPE_U8);

template <typename Condition>
void wait_until(Condition condition) {
  for (int tries = 0; !condition(); tries++) {
    CHECK(tries < 6000);
    usleep(10000);
  }
}

collscope_stats totals() {
  collscope_stats sum{};
  collscope_each_stats(
      [](void* user, const collscope_stats* row) {
        static_cast<collscope_stats*>(user)->ops += row->ops;
        static_cast<collscope_stats*>(user)->samples += row->samples;
      },
      &sum);
  return sum;
}

void null_and_made_up_handles_do_nothing() {
  Comm comm(CommArgs("mccl", 1, 0, 1));
  Op real = comm.begin(kBarrier);
  for (collscope_op op : {uint64_t{0}, uint64_t{2}, ~uint64_t{0}, real.get() ^ (uint64_t{1} << 50), real.get() + 4}) {
    collscope_op_started(op);
    collscope_op_start_phase(op, COLLSCOPE_PHASE_DATA);
    collscope_op_end_phase(op, COLLSCOPE_PHASE_DATA);
    collscope_op_waiting_on(op, 1);
    collscope_op_not_waiting(op);
    collscope_op_set_algo(op, 1);
    collscope_op_drop_sample(op);
    collscope_op_abandon(op);
    collscope_op_refuse(op, 1);
    collscope_op_fail(op, COLLSCOPE_COMM_ERROR, 1, nullptr);
    collscope_op_finish_timed(op, nullptr);
    collscope_op_finish_observed(op);
    CHECK(collscope_op_seq(op) == 0 && collscope_op_result(op) == COLLSCOPE_PENDING);
  }
  CHECK(!comm.last_sample() && !comm.failure());
  real.start_phase(200);
  real.set_algo([] { Label made_up(""); made_up.id = 999; return made_up; }());
  CHECK(real.finish() == COLLSCOPE_SUCCESS);
  comm.begin(OpArgs(99, 1, 99).reduction(99).algo(Label("ring"))).finish();
  CHECK(comm.last_sample()->kind == COLLSCOPE_OTHER && same(comm.last_sample()->algo, "ring"));

  CHECK(!collscope_comm_create(nullptr) && !collscope_op_begin(comm.get(), nullptr));
  CHECK(!collscope_op_begin(nullptr, &kBarrier.c) && !collscope_gpu_timer_create(nullptr));
  CHECK(!collscope_gpu_begin(nullptr, &kBarrier.c, nullptr) && !collscope_comm_would_trace(nullptr, 0));
  CHECK(!collscope_label_new(nullptr, 9) && !collscope_call_site_new(nullptr, 1, nullptr));
  CHECK(!collscope_comm_last_sample(comm.get(), nullptr) && !collscope_set_logger(nullptr, nullptr));
  CHECK(collscope_comm_splitting(nullptr, [](void*) { return 5; }, nullptr) == 5);
  collscope_comm_destroy(nullptr);
  collscope_comm_set_step(nullptr, 1);
  collscope_comm_set_force_trace(nullptr, true);
  collscope_comm_set_weight_from(nullptr, 1, 1);
  collscope_comm_set_global_rank(nullptr, 1);
  collscope_comm_report_error(nullptr, 1, nullptr);
  collscope_comm_split_without_joining(nullptr, 1);
  collscope_comm_buffer_registered(nullptr, nullptr, 1);
  collscope_comm_buffer_deregistered(nullptr, nullptr);
  collscope_set_weight_from(nullptr, 1, 1);
  collscope_group_end(nullptr);
  collscope_gpu_end(nullptr, 1);
  collscope_gpu_fail(nullptr, 1, 1, nullptr);
  collscope_gpu_timer_destroy(nullptr);
  collscope_add_reporter(nullptr);
  collscope_add_hooks(nullptr);
  collscope_each_sample(nullptr, nullptr);
  collscope_each_stats(nullptr, nullptr);
}

void a_stale_handle_cannot_touch_the_op_that_took_its_place() {
  const char* settings[] = {"buffer_size=2", nullptr};
  CHECK(collscope_start(settings));
  collscope_op stale, outlives;
  {
    Comm comm(CommArgs("mccl", 1, 0, 1));
    stale = comm.begin(kBarrier).release();
    collscope_op_finish(stale);
    outlives = comm.begin(kBarrier).release();
    Op in_its_place = comm.begin(kBarrier), without_a_slot = comm.begin(kBarrier);
    collscope_op_fail(stale, COLLSCOPE_COMM_ERROR, 1, nullptr);
    CHECK(in_its_place.finish() == COLLSCOPE_SUCCESS && !without_a_slot.get() && !comm.failure());
  }
  for (uint64_t id = 2; id < 50; id++) {
    Comm later(CommArgs("mccl", id, 0, 1));
    Op first = later.begin(kBarrier), second = later.begin(kBarrier);
    collscope_op_fail(stale, COLLSCOPE_COMM_ERROR, 1, nullptr);
    CHECK(first.finish() == COLLSCOPE_SUCCESS && second.finish() == COLLSCOPE_SUCCESS);
  }
  CHECK(collscope_op_seq(outlives) == 1 && collscope_op_finish(outlives) == COLLSCOPE_SUCCESS);
}

void structs_of_older_and_newer_headers_work() {
  Comm comm(CommArgs("mccl", 1, 0, 1));
  // On the heap and no larger than they say, so that AddressSanitizer sees a read past them.
  auto cut = [](auto whole, uint32_t size) {
    whole.struct_size = size;
    return static_cast<decltype(whole)*>(std::memcpy(std::malloc(size), &whole, size));
  };
  auto* older = cut(OpArgs(COLLSCOPE_ALLREDUCE, 5, COLLSCOPE_F32).tag(Label("cut off")).c, offsetof(collscope_op_args, algo));
  collscope_op_finish(collscope_op_begin(comm.get(), older));
  CHECK(comm.last_sample()->bytes == 20 && !comm.last_sample()->tag);
  auto* sample = cut(blank<collscope_sample>(), offsetof(collscope_sample, library));
  CHECK(collscope_comm_last_sample(comm.get(), sample));
  CHECK(sample->comm_id == 1 && sample->struct_size == offsetof(collscope_sample, library));
  std::free(older);
  std::free(sample);

  struct {
    collscope_op_args known = OpArgs(COLLSCOPE_ALLREDUCE, 6, COLLSCOPE_F32).c;
    uint64_t added = 1;
  } newer;
  newer.known.struct_size = sizeof newer;
  collscope_op_finish(collscope_op_begin(comm.get(), &newer.known));
  CHECK(comm.last_sample()->bytes == 24);
  newer.known.struct_size = 0;
  CHECK(!collscope_op_begin(comm.get(), &newer.known) && std::strstr(collscope_last_error(), "struct_size"));
}

void bad_arguments_say_why() {
  static std::string log;
  CHECK(collscope_set_logger([](void*, int32_t level, const char* line) { log += std::to_string(level) + line; }, nullptr));
  const char *typo[] = {"timeut=1s", nullptr}, *good[] = {"timeout=1s", nullptr};
  CHECK(!collscope_start(typo) && std::strstr(collscope_last_error(), "the nearest is timeout"));
  CHECK(collscope_start(good) && !collscope_start(nullptr));
  CHECK(!Comm(CommArgs("mccl", 1, 4, 4)) && std::strstr(collscope_last_error(), "rank 4 of 4"));
  CHECK(log.find("2collscope: \"mccl\" communicator 0x1 is not recorded") == 0);
  CHECK(!Comm(CommArgs(nullptr, 1, 0, 1)) && !collscope_set_dump_file("{typo}"));
  CHECK(collscope_set_dump_file("own-{pid}.dump") && access(collscope_dump(), R_OK) == 0);
}

void the_environment_wins_over_the_librarys_defaults() {
  setenv("COLLSCOPE_ENABLE", "no", 1);
  const char* settings[] = {"enable=yes", nullptr};
  CHECK(collscope_start(settings) && !collscope_is_enabled() && !Comm(CommArgs("mccl", 1, 0, 1)));
}

void a_sample_says_what_the_op_was() {
  Comm comm(CommArgs("mccl", 9, 1, 2).name("dp").device(3).global_rank(17));
  collscope_set_step(12);
  int line = __LINE__ + 1;
  Op op = comm.begin(OpArgs(COLLSCOPE_BROADCAST, 8, COLLSCOPE_BF16).peer(1).tag(Label("weights")).at(COLLSCOPE_HERE));
  auto timing = blank<collscope_timing>();
  timing.timer = COLLSCOPE_TIMER_GPU_CLOCK;
  timing.started_ns = collscope_now_ns();
  timing.running_ns = 5000000;
  timing.phases[COLLSCOPE_PHASE_DATA].total_ns = 3000000;
  op.finish(timing);
  collscope_sample sample = comm.last_sample().value();
  CHECK(same(sample.library, "mccl") && same(sample.comm_name, "dp") && same(sample.tag, "weights"));
  CHECK(sample.call_site == __FILE__ ":" + std::to_string(line));
  CHECK(sample.rank == 1 && sample.global_rank == 17 && sample.device == 3 && sample.step == 12);
  CHECK(sample.peer == 1 && sample.bytes == 16 && sample.timer == COLLSCOPE_TIMER_GPU_CLOCK);
  CHECK((sample.running_ns + 500) / 1000 == 5000 && (sample.phases[COLLSCOPE_PHASE_DATA].total_ns + 500) / 1000 == 3000);
}

void a_supplied_counter_and_a_group_decide_what_is_traced() {
  uint64_t counter = 0;
  Comm comm(CommArgs("mccl", 1, 0, 4).sampling_weight(10).sample_counter(&counter));
  for (counter = 8; counter < 13; counter++) {
    Op op = comm.begin(kBarrier);
    CHECK(op.is_traced() == (counter == 10));
    op.finish();
  }
  Group group;
  for (uint32_t peer = 1; peer < 4; peer++) {
    counter = 19 + peer;
    Op op = comm.begin(OpArgs(COLLSCOPE_SEND, 1, COLLSCOPE_U8).peer(peer).in(group));
    CHECK(op.is_traced());
    op.finish();
  }
}

void reporters_see_their_own_communicator_and_end_with_it() {
  static std::atomic<int> everyones{0};
  auto all = blank<collscope_reporter>();
  all.report = [](void*, const collscope_sample*) { everyones++; };
  collscope_add_reporter(&all);
  auto seen = std::make_shared<int>(0);
  Comm other(CommArgs("nccl", 1, 0, 1));
  {
    Comm comm(CommArgs("mccl", 1, 0, 1));
    comm.add_reporter([](auto&) { throw 1; });
    comm.add_reporter([seen](auto&) { ++*seen; });
    Hooks throwing;
    throwing.op_end = [seen](auto&, auto) { throw 1; };
    comm.add_hooks(std::move(throwing));
    for (int i = 0; i < 5; i++) comm.begin(kBarrier).finish(), other.begin(kBarrier).finish();
  }
  Comm().add_reporter([seen](auto&) {});
  CHECK(*seen == 5 && seen.use_count() == 1);
  collscope_flush();
  CHECK(everyones == 10);
}

void a_timeout_and_a_polled_error_reach_the_library() {
  std::atomic<int> aborted_with{-1};
  CommArgs args = CommArgs("mccl", 1, 0, 1).timeout(20ms);
  args.c.user = &aborted_with;
  args.c.on_abort = [](void* user, const collscope_failure* failure) { *static_cast<std::atomic<int>*>(user) = failure->result; };
  Comm slow(args);
  Op op = slow.begin(kBarrier);
  wait_until([&] { return aborted_with == COLLSCOPE_TIMEOUT; });
  CHECK(op.result() == COLLSCOPE_TIMEOUT && op.finish() == COLLSCOPE_TIMEOUT);

  CommArgs polled("mccl", 2, 0, 1);
  polled.c.poll_errors = [](void*, const char** message) { return *message = "link down", 6; };
  Comm broken(polled);
  wait_until([&] { return broken.failure().has_value(); });
  CHECK(broken.failure()->code == 6 && same(broken.failure()->message, "link down"));
}

void ops_begin_and_end_on_any_threads() {
  const char* settings[] = {"buffer_size=16", nullptr};
  collscope_start(settings);
  Comm comm(CommArgs("mccl", 1, 0, 1));
  std::atomic<collscope_op> handed_over{0};
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 4; thread++) {
    threads.emplace_back([&] {
      for (int i = 0; i < 2000; i++) collscope_op_finish(handed_over.exchange(comm.begin(kBarrier).release()));
    });
  }
  for (std::thread& thread : threads) thread.join();
  collscope_op_finish(handed_over);
  uint64_t samples = 0;
  collscope_each_sample([](void* user, const collscope_sample*) { ++*static_cast<uint64_t*>(user); }, &samples);
  CHECK(totals().ops == 8000 && samples == 8000);
}

void a_forked_child_leaves_its_parents_ops_alone() {
  Comm comm(CommArgs("mccl", 1, 0, 1));
  Op op = comm.begin(kBarrier);
  if (fork() == 0) {
    op.fail(1);
    Comm own(CommArgs("mccl", 2, 0, 1));
    own.begin(kBarrier).finish();
    _exit(!comm.begin(kBarrier).get() && totals().ops == 1 ? 0 : 1);
  }
  int status = 1;
  wait(&status);
  CHECK(status == 0 && op.finish() == COLLSCOPE_SUCCESS && totals().ops == 1);
}

void linking_it_does_not_interpose_mpi() {
  CHECK(collscope_version() && !dlsym(RTLD_DEFAULT, "MPI_Allreduce") && !dlsym(RTLD_DEFAULT, "PMPI_Allreduce"));
}

int main(int argc, char** argv) {
  return run_case(argc, argv,
                  {CASE(null_and_made_up_handles_do_nothing), CASE(a_stale_handle_cannot_touch_the_op_that_took_its_place),
                   CASE(structs_of_older_and_newer_headers_work), CASE(bad_arguments_say_why),
                   CASE(the_environment_wins_over_the_librarys_defaults), CASE(a_sample_says_what_the_op_was),
                   CASE(a_supplied_counter_and_a_group_decide_what_is_traced),
                   CASE(reporters_see_their_own_communicator_and_end_with_it),
                   CASE(a_timeout_and_a_polled_error_reach_the_library), CASE(ops_begin_and_end_on_any_threads),
                   CASE(a_forked_child_leaves_its_parents_ops_alone), CASE(linking_it_does_not_interpose_mpi)});
}
