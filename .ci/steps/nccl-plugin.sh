#!/usr/bin/env bash
# The release build of the NCCL plugin, under the stand-in host, as `collscope analyze` sees it.
set -euo pipefail
.ci/apt jq

release=${CARGO_TARGET_DIR:-target}/release
plugin=$(realpath "$release/libnccl_profiler_collscope.so")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cc -O2 -Wall -Wextra -Werror -pthread nccl-plugin/tests/host/{plugin_host,model,scenarios,network}.c -ldl -o "$scratch/host"

nccl-plugin/tests/verdicts.sh "$release"

# A throttled link, as each command shows it.
for rank in 0 1 2 3; do
  COLLSCOPE_DIR=$scratch/links COLLSCOPE_NETWORK_EVENTS=true \
    "$scratch/host" -n 4 -r "$rank" -S network -k 40 -F slow-link,noise "$plugin" >/dev/null
done
"$release/collscope" analyze --json "$scratch/links" | jq -e '[.slow_links[] | [.from, .to]] == [[1, 2]]'
"$release/collscope" report --json "$scratch/links" |
  jq -e '[.links[] | [.from, .to, .bytes / 1048576, .gbs > 0]] == [range(4) | [., (. + 1) % 4, 960, true]]'
"$release/collscope" report "$scratch/links" | grep 'rank 1 to rank 2'
"$release/collscope" report "$scratch/links" --html "$scratch/links.html" >/dev/null
grep -q 'class="blamed[^>]*title="rank 1 to rank 2' "$scratch/links.html"

# Optimised code meets other races than the tests' build does.
COLLSCOPE_DIR=$scratch/chaos "$scratch/host" -S chaos -k 500000 "$plugin" >"$scratch/log" 2>&1
if grep panicked "$scratch/log"; then exit 1; fi
