#!/usr/bin/env bash
# The embedded PTX is current and assembles, and what the GPU check runs still runs.
set -euo pipefail

python=$(.ci/pip nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-nvcc-cu12==12.8.93)/python
"$python" scripts/build-ptx.py --check

cargo test -q --test cuda -- --ignored targets::
cargo test -q --features collscope/cuda --doc manual::Cuda

# The tests above have built the stand-in driver, and marked it as the one used last.
standin=$(find "${CARGO_TARGET_DIR:-target}/tmp/cuda-standin" -name built -printf '%T@ %h\n' | sort -n | tail -n 1)
cargo build -q --features collscope/cuda --example embed_cuda
LD_LIBRARY_PATH=${standin#* } "${CARGO_TARGET_DIR:-target}/debug/examples/embed_cuda" |
    grep -c gpu_ | grep -qx 6
