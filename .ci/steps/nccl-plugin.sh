#!/usr/bin/env bash
# The release build of the NCCL plugin, under the stand-in host, as `collscope analyze` sees it.
set -euo pipefail

release=${CARGO_TARGET_DIR:-target}/release
plugin=$(realpath "$release/libnccl_profiler_collscope.so")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cc -O2 -Wall -Wextra -Werror -pthread nccl-plugin/tests/host/{plugin_host,model,scenarios}.c -ldl -o "$scratch/host"

# expect VERDICT "ARGUMENTS OF RANK 2" "ARGUMENTS OF THE OTHERS"
expect() {
  local rank arguments said
  for rank in 0 1 2 3; do
    if ((rank == 2)); then read -ra arguments <<<"$2"; else read -ra arguments <<<"$3"; fi
    COLLSCOPE_DIR=$scratch/$1 "$scratch/host" -n 4 -r "$rank" "${arguments[@]}" "$plugin" >/dev/null
  done
  said=$("$release/collscope" analyze "$scratch/$1") || true
  echo "$said"
  [[ $said == "$1: "* && ($1 == healthy || $said == "$1: rank 2 "*) ]]
}

expect healthy "-t -q 64" "-t -q 64"
expect missing_rank "-m 5000" "-s 5000"
expect stalled_rank "-s 5000" "-k 5001"
expect straggler "-a 40000" ""

# Optimised code meets other races than the tests' build does.
COLLSCOPE_DIR=$scratch/chaos "$scratch/host" -S chaos -k 500000 "$plugin" >"$scratch/log" 2>&1
if grep panicked "$scratch/log"; then exit 1; fi
