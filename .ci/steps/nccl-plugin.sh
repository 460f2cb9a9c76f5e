#!/usr/bin/env bash
# The release build of the NCCL plugin, under the stand-in host, as `collscope analyze` sees it.
set -euo pipefail

release=${CARGO_TARGET_DIR:-target}/release
plugin=$(realpath "$release/libnccl_profiler_collscope.so")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cc -O2 -Wall -Wextra -Werror -pthread nccl-plugin/tests/host/{plugin_host,model,scenarios,network}.c -ldl -o "$scratch/host"

nccl-plugin/tests/verdicts.sh "$release"

# Optimised code meets other races than the tests' build does.
COLLSCOPE_DIR=$scratch/chaos "$scratch/host" -S chaos -k 500000 "$plugin" >"$scratch/log" 2>&1
if grep panicked "$scratch/log"; then exit 1; fi
