// A C++ library that records 1,000 allgathers, with phases and a reporter.
//
//     export PKG_CONFIG_PATH=$(collscope paths --json | jq -r .pkg_config)
//     c++ -std=c++17 embed.cc $(pkg-config --cflags --libs collscope) -o embed
//     COLLSCOPE_DIR=records ./embed && collscope report records

#include <algorithm>
#include <collscope.hpp>
#include <iostream>
#include <vector>

class Communicator {
 public:
  Communicator(uint64_t id, uint32_t rank, uint32_t size)
      : profiler_(collscope::CommArgs("mccl", id, rank, size).name("dp")) {}

  const collscope::Comm& profiler() const { return profiler_; }

  void all_gather(const std::vector<float>& input, std::vector<float>& output) {
    static const collscope::Label ring("ring");
    // If this function returns early or throws, the op is recorded as failed.
    auto op = profiler_.begin(collscope::OpArgs(COLLSCOPE_ALLGATHER, input.size(), COLLSCOPE_F32)
                                  .algo(ring)
                                  .op_count(op_count_++)
                                  .at(COLLSCOPE_HERE));
    {
      auto registering = op.phase(COLLSCOPE_PHASE_BUF_REG);
      output.resize(input.size());
    }
    op.start_phase(COLLSCOPE_PHASE_DATA);
    std::copy(input.begin(), input.end(), output.begin());  // Stands in for the transfer.
    op.finish();
  }

 private:
  collscope::Comm profiler_;
  uint64_t op_count_ = 0;
};

int main() {
  uint64_t samples = 0, data_ns = 0;
  {
    Communicator comm(0x5eed, 0, 1);
    comm.profiler().add_reporter([&](const collscope_sample& sample) {
      samples++;
      data_ns += sample.phases[COLLSCOPE_PHASE_DATA].total_ns;
    });
    std::vector<float> input(4096, 1), output;
    for (int i = 0; i < 1000; i++) comm.all_gather(input, output);
  }  // The reporter has had its last sample by now.
  std::cout << "mccl: " << samples << " samples, " << data_ns << " ns in the data phase\n";
}
