#!/usr/bin/env bash
# Runs collscope on the mpi backend across two network namespaces, joined by a veth pair and with
# TCP as MPI's only transport. .ci/steps/mpi.sh starts it in fresh namespaces.
set -euo pipefail

collscope=$(realpath "$1")
dumps=$(realpath "$(dirname "$0")/../testdata/torch-2.16-gloo")
# shellcheck source=scripts/two-hosts.sh
source "$(dirname "$0")/two-hosts.sh"

# Usage: launch EXPECTED_EXIT COMMAND...
launch() {
    local expected=$1 status=0
    shift
    echo "across two hosts: $*" >&2
    timeout 120 "${mpirun[@]}" -x COLLSCOPE_CALL_LOG=true \
        "$collscope" "$@" --backend mpi >out 2>err </dev/null || status=$?
    ((status == expected)) || { cat out err && echo "exit $status, not $expected" && exit 1; }
}

analyze() {
    "$collscope" analyze "$1" --json >out || true
}

launch 0 bench -b 8 -e 1M -f 32 -n 2 --json
expect '(.rows | length) == 4 and all(.rows[]; .wrong == 0)'
ip -json -statistics link show wire >out
expect '.[0].stats64.rx.bytes > 1000000'

launch 0 demo --steps 3 --timeout 1m --out healthy
analyze healthy
expect '.verdict == "healthy" and .records == 480 and [.ranks[].host] == ["node1", "node1", "node2", "node2"]'

launch 0 replay healthy --json
expect '.calls == 120 and .wrong == 0'

launch 0 replay "$dumps/healthy_all_ops/json" --json
expect '.calls == 11 and .skipped == 0 and .wrong == 0'
launch 0 replay "$dumps/healthy_subgroups/json" --json
expect '.calls > 0 and .skipped == 0 and .wrong == 0'

launch 1 demo --steps 3 --fault skip --fault-rank 2 --out absent
analyze absent
expect '.verdict == "missing_rank" and .culprits == [2] and .culprit_hosts == ["node2"]'
