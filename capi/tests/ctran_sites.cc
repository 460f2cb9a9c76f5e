// Every shape in which the algorithms of CTRAN, the collectives layer of Meta's torchcomms, call
// their profiler. In the orders below R is buffer registration, C control and D data.

#include <collscope.hpp>
#include <stdexcept>
#include <string>

#include "check.h"

using collscope::Comm;
using collscope::CommArgs;
using collscope::Label;
using collscope::Op;
using collscope::OpArgs;

constexpr collscope_phase R = COLLSCOPE_PHASE_BUF_REG, C = COLLSCOPE_PHASE_CTRL, D = COLLSCOPE_PHASE_DATA;

// A communicator whose hooks write down what happens to its traced ops.
struct Watched {
  explicit Watched(int64_t weight = 1) : comm(CommArgs("mccl", 7, 1, 4).sampling_weight(weight)) {
    collscope::Hooks hooks;
    hooks.op_begin = [this](auto&) { events += "["; };
    hooks.phase_start = [this](auto&, collscope_phase phase) { events += {"RCD"[phase], '+'}; };
    hooks.phase_end = [this](auto&, collscope_phase phase) { events += {"RCD"[phase], '-'}; };
    hooks.op_end = [this](auto&, collscope_result result) { events += result == COLLSCOPE_SUCCESS ? "]" : "!"; };
    comm.add_hooks(hooks);
  }

  std::string events;
  Comm comm;
};

void play(Op& op, std::string_view order) {
  for (size_t at = 0; at < order.size(); at += 2) {
    auto phase = static_cast<collscope_phase>(std::string_view("RCD").find(order[at]));
    order[at + 1] == '+' ? op.start_phase(phase) : op.end_phase(phase);
    for (uint64_t start = collscope_now_ns(); collscope_now_ns() < start + 2000;) {
    }
  }
}

OpArgs all_gather(uint64_t op_count) { return OpArgs(COLLSCOPE_ALLGATHER, 256, COLLSCOPE_F32).op_count(op_count); }

void every_order_of_phases_is_timed() {
  struct Site {
    const char* algo;
    collscope_kind kind;
    std::string order;
    const char* closed_at_the_end;
  } sites[] = {
      {"AllGatherRing", COLLSCOPE_ALLGATHER, "R+R-C+C-D+D-", ""},
      {"AllGatherBrucksFF", COLLSCOPE_ALLGATHER, "R+R-C+C-D+D-", ""},
      {"AllGatherP/Direct", COLLSCOPE_ALLGATHER, "R+R-C+C-D+D-", ""},
      {"AllGatherP/Pipeline", COLLSCOPE_ALLGATHER, "R+R-C+C-D+D-", ""},
      {"AllGather/StreamedRd", COLLSCOPE_ALLGATHER, "R+R-C+C-D+D-", ""},
      {"AllGatherP/StreamedRd", COLLSCOPE_ALLGATHER, "C+C-D+D-", ""},
      {"AllGatherDirect", COLLSCOPE_ALLGATHER, "R+R-C+D+C-D-", ""},
      {"AllReduceRing", COLLSCOPE_ALLREDUCE, "D+D-", ""},
      {"AllToAllP", COLLSCOPE_ALLTOALL, "C+C-R+R-D+D-", ""},
      {"AllToAllP/exchanged", COLLSCOPE_ALLTOALL, "D+D-", ""},
      {"AllToAllv", COLLSCOPE_ALLTOALLV, "R+R-C+R+R-C-D+D-", ""},
      {"AllToAllv/no network peer", COLLSCOPE_ALLTOALLV, "C+D+D-", "C-"},
      {"SendRecv", COLLSCOPE_SEND, "R+R-C+R+R-D+C-D-", ""},
      {"SendRecv/receives only", COLLSCOPE_RECV, "R+R-R+R-", ""},
  };
  Watched watched;
  uint64_t op_count = uint64_t{1} << 40;
  for (const Site& site : sites) {
    watched.events.clear();
    Op op = watched.comm.begin(OpArgs(site.kind, 256, COLLSCOPE_F32).op_count(++op_count));
    COLLSCOPE_IF_TRACED(op, op.set_algo(Label(std::string("Ctran") + site.algo)));
    play(op, site.order);
    CHECK(op.finish() == COLLSCOPE_SUCCESS);

    CHECK(watched.events == "[" + site.order + site.closed_at_the_end + "]");
    collscope_sample sample = watched.comm.last_sample().value();
    CHECK(sample.op_count == op_count && sample.kind == site.kind);
    CHECK(sample.algo == std::string("Ctran") + site.algo);
    for (collscope_phase phase : {R, C, D}) {
      CHECK((sample.phases[phase].total_ns >= 1000) == (site.order.find("RCD"[phase]) != std::string::npos));
      CHECK(sample.phases[phase].end_ns <= sample.running_ns + 1);
    }
  }
}

void crossing_phases_overlap_and_repeated_ones_add_up() {
  Watched watched;
  Op op = watched.comm.begin(all_gather(0));
  play(op, "R+R-C+R+R-D+C-D-C-");
  op.finish();
  CHECK(watched.events == "[R+R-C+R+R-D+C-D-]");
  collscope_sample sample = watched.comm.last_sample().value();
  CHECK(sample.phases[D].start_ns < sample.phases[C].end_ns && sample.phases[C].end_ns < sample.phases[D].end_ns);
  CHECK(sample.phases[R].total_ns >= 3900);
  CHECK(sample.phases[R].total_ns < sample.phases[R].end_ns - sample.phases[R].start_ns);
  CHECK(sample.bytes_sent == 1024 && sample.bytes_received == 4096);
}

void context_is_built_only_for_traced_ops() {
  Watched watched(10);
  int built = 0, conditions = 0;
  for (uint64_t count = 0; count < 100; count++) {
    Op op = watched.comm.begin(all_gather(count));
    COLLSCOPE_IF_TRACED(op, {
      std::pair<int, int> with_a_comma{1, 2};
      built += with_a_comma.first;
    });
    COLLSCOPE_IF_TRACED_AND(op.get(), ++conditions % 2 == 0, built += 100);
    op.finish();
  }
  CHECK(built == 510 && conditions == 10);
  watched.comm.set_force_trace(true);
  watched.comm.begin(all_gather(101)).finish();
  CHECK(watched.comm.last_sample()->forced && watched.comm.last_sample()->op_count == 101);
}

void a_communicator_without_a_profiler_needs_no_test() {
  Comm none;
  Op op = none.begin(all_gather(0));
  COLLSCOPE_IF_TRACED(op, CHECK(false));
  play(op, "R+R-D+");
  CHECK(op.finish() == COLLSCOPE_SUCCESS && !none.last_sample() && !none.failure());
}

void an_early_return_or_an_exception_is_a_failure() {
  Watched watched;
  [&] {
    Op op = watched.comm.begin(all_gather(0));
    op.start_phase(C);
  }();
  try {
    Op op = watched.comm.begin(all_gather(1));
    auto data = op.phase(D);
    throw std::runtime_error("aborted");
  } catch (const std::runtime_error&) {
  }
  CHECK(watched.events == "[C+C-![D+D-!");
  CHECK(watched.comm.last_sample()->result == COLLSCOPE_COMM_ERROR);
  CHECK(watched.comm.failure()->result == COLLSCOPE_COMM_ERROR);
}

// CTRAN keeps one op for each communicator, and has no object for it.
void the_next_begin_closes_an_op_that_was_left_open() {
  Watched watched;
  Op current = watched.comm.begin(all_gather(0));
  current = watched.comm.begin(all_gather(1));
  current.finish();
  current.finish();
  CHECK(watched.events == "[[!]");
}

void all_to_all_v_has_sizes_for_each_peer() {
  Watched watched;
  size_t send[] = {1, 2, 3, 4}, recv[] = {0, 0, 5, 0};
  watched.comm.begin(OpArgs(COLLSCOPE_ALLTOALLV, 0, COLLSCOPE_F64).peer_counts(send, recv)).finish();
  CHECK(watched.comm.last_sample()->bytes_sent == 80 && watched.comm.last_sample()->bytes_received == 40);
}

void a_batch_of_transfers_takes_no_place_among_the_collectives() {
  Watched watched;
  watched.comm.begin(all_gather(0)).finish();
  watched.comm.begin(OpArgs(COLLSCOPE_SEND, 4096, COLLSCOPE_U8).peer(3).op_count(1).unmatched()).finish();
  CHECK(watched.comm.last_sample()->peer == 3 && watched.comm.last_sample()->op_count == 1);
  CHECK(collscope_comm_next_seq(watched.comm.get()) == 1);
  Op first_send = watched.comm.begin(OpArgs(COLLSCOPE_SEND, 1, COLLSCOPE_U8).peer(3));
  CHECK(first_send.seq() == 0);
  first_send.finish();
}

int main(int argc, char** argv) {
  return run_case(argc, argv,
                  {CASE(every_order_of_phases_is_timed), CASE(crossing_phases_overlap_and_repeated_ones_add_up),
                   CASE(context_is_built_only_for_traced_ops), CASE(a_communicator_without_a_profiler_needs_no_test),
                   CASE(an_early_return_or_an_exception_is_a_failure),
                   CASE(the_next_begin_closes_an_op_that_was_left_open), CASE(all_to_all_v_has_sizes_for_each_peer),
                   CASE(a_batch_of_transfers_takes_no_place_among_the_collectives)});
}
