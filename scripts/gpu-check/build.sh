#!/usr/bin/env bash
# Builds target/gpu-check/ and target/gpu-check.tar.gz: all that the GPU check needs, for a machine
# with an NVIDIA driver but no Rust and no network. There, run its run.sh.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
cd "$here/../.."
target=${CARGO_TARGET_DIR:-target}
bundle=$target/gpu-check
limit=$((40 << 20))

cargo build --release
cargo build --release --features collscope/cuda --example embed_cuda
tests=$(cargo rustc --release -p collscope-algos --features nccl --test cuda --message-format json -- --cfg real_gpu |
    sed -n 's|.*"executable":"\([^"]*\)".*|\1|p')

rm -rf "$bundle"
mkdir -p "$bundle"
install -s "$tests" "$bundle/gpu-tests"
install -s "$target"/release/{collscope,examples/embed_cuda,libnccl_profiler_collscope.so} "$bundle"
install "$here"/{run.sh,nccl_torch.py} "$bundle"
tar -czf "$bundle.tar.gz" -C "$target" gpu-check

bytes=$(du -sb "$bundle" | cut -f1)
if ((bytes > limit)); then
    echo "$bundle is $((bytes >> 20)) MiB, over the limit of $((limit >> 20))" >&2
    exit 1
fi
echo "$bundle.tar.gz ($((bytes >> 20)) MiB unpacked): on the GPU machine, run gpu-check/run.sh"
