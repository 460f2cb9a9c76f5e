#!/usr/bin/env bash
# Runs an unmodified MPI program under `collscope run` across two network namespaces.
# .ci/steps/two-hosts.sh starts it in fresh namespaces.
set -euo pipefail

collscope=$(realpath "$1")
scripts=$(realpath "$(dirname "$0")")
# shellcheck source=scripts/two-hosts.sh
source "$scripts/two-hosts.sh"

cat >job.c <<'END'
#include <mpi.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
  int rank, sum;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int step = 0; step < 10; step++) {
    int is_fault = rank == 3 && step == 7;
    if (is_fault && !strcmp(argv[1], "skip")) pause();
    if (is_fault && !strcmp(argv[1], "freeze")) raise(SIGSTOP);
    if (is_fault && !strcmp(argv[1], "mismatch")) MPI_Barrier(MPI_COMM_WORLD);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  }
  return MPI_Finalize();
}
END
mpicc.openmpi -g job.c -o job

analyze() {
    "$collscope" analyze "$@" --json >out || true
}

echo "Outside mpirun, its variables reach the other host, beside the user's -x"
timeout 60 "$collscope" run --out shared -- "${mpirun[@]}" -x TMPDIR ./job healthy </dev/null
analyze shared
expect '.verdict == "healthy" and [.ranks[].host] == ["node1", "node1", "node2", "node2"]'

mkdir own
"${second_host[@]}" mount -t tmpfs tmpfs "$work/own"

echo "Without a shared folder, run outside mpirun gets the other host's ranks from the console"
timeout 60 "$collscope" run --out own/outside --timeout 6s --abort-on-hang -- "${mpirun[@]}" ./job skip </dev/null 2>log || true
grep -q '^missing_rank: rank 3 ' log || { cat log && exit 1; }

for case in skip:missing_rank freeze:dead_rank mismatch:mismatch; do
    fault=${case%:*}
    echo "Without a shared folder, the ranks' lines alone give the verdict: $case"
    "${mpirun[@]}" "$collscope" run --out "own/$fault" --timeout 6s -- ./job "$fault" </dev/null 2>log &
    for _ in {1..600}; do
        (($(grep -o 'collscope-position rank=. state=[tis]' log | cut -d' ' -f2 | sort -u | wc -l) == 4)) && break
        sleep 0.1
    done
    grep collscope-position log >lines
    mkdir "gathered-$fault"
    cp "own/$fault"/*.record "gathered-$fault"
    "${second_host[@]}" sh -c "cp '$work/own/$fault'/*.record '$work/gathered-$fault'"
    kill $!
    wait $! || true
    analyze lines
    expect ".verdict == \"${case#*:}\" and .culprits == [3] and .culprit_hosts == [\"node2\"]"
    analyze "gathered-$fault"
    expect ".verdict == \"${case#*:}\" and .culprits == [3]"
done
