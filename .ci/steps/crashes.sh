#!/usr/bin/env bash
# Crashes one rank of a real MPI job under `collscope run`. The records and the console output must
# give the cause together, and so must an archive of them on standard input.
set -euo pipefail

.ci/apt openmpi-bin libopenmpi-dev mpich libmpich-dev jq
collscope=${CARGO_TARGET_DIR:-target}/release/collscope
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl=self,vader \
    OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_mpi_yield_when_idle=1

# Reads a verdict in JSON. No rank but 2 may be blamed, and with the launcher's word it must be.
check() {
    local name=$1 kind=$2 culprits=$3 answer
    answer=$(jq -c '[.cause.kind, .culprits]')
    echo "$name: $answer"
    [[ $answer == "[\"$kind\",[2]]" || $answer == "[\"$kind\",$culprits]" ]]
}

for mpi in openmpi mpich; do
    "mpicc.$mpi" tests/crashes/crash.c -o "$out/crash"
    for case in segfault:signal killed:signal abort:exception exit:unknown; do
        fault=${case%:*} kind=${case#*:} job=$out/$mpi-${case%:*} culprits='[2]'
        # MPICH does not say which rank it was, and kills the others at once.
        if [[ $mpi == mpich && $fault == killed ]]; then culprits='[]'; fi
        timeout 60 "$collscope" run --out "$job" -- "mpirun.$mpi" -np 3 "$out/crash" "$fault" \
            >/dev/null 2>&1 || true
        { "$collscope" analyze --json "$job" || true; } | check "$mpi $fault" "$kind" "$culprits"
        { tar -cz -C "$job" . | "$collscope" analyze --json - || true; } |
            check "$mpi $fault, archived" "$kind" "$culprits"
    done
    rm "$out/$mpi-abort"/console*
    { "$collscope" analyze --json "$out/$mpi-abort" || true; } |
        check "$mpi abort, without the console" exception '[2]'
done
