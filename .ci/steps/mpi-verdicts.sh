#!/usr/bin/env bash
# Hangs real MPI jobs in every way that the diagnosis knows, under Open MPI and MPICH, and checks each verdict.
set -euo pipefail

.ci/apt openmpi-bin libopenmpi-dev mpich libmpich-dev
python3 -B tests/mpi/verdicts.py "${CARGO_TARGET_DIR:-target}/release/collscope" openmpi mpich
