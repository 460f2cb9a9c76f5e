#!/usr/bin/env bash
# Tests the mpi backend under Open MPI: on one machine, then across two network namespaces.
set -euo pipefail

.ci/apt openmpi-bin libopenmpi-dev libclang-dev iproute2 jq

# Debian's plain mpicc may be MPICH's.
export MPICC=mpicc.openmpi
cargo clippy --features collscope-cli/mpi --all-targets -- -D warnings
cargo test --features collscope-cli/mpi --test mpi
# Naming a test keeps the features of the dependencies as they were built above.
cargo build --features collscope-cli/mpi --bin collscope --test mpi

# Everything runs in namespaces of its own, which end with the script, as do its processes.
unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc \
    scripts/mpi-two-hosts.sh "${CARGO_TARGET_DIR:-target}/debug/collscope"
