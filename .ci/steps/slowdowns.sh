#!/usr/bin/env bash
# Runs real MPI jobs with a known delay, and checks the rank and the step that are named.
set -euo pipefail

.ci/apt openmpi-bin libopenmpi-dev
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
PYTHONDONTWRITEBYTECODE=1 scripts/slowdowns/accuracy.py \
    "${BINARY:-target/release/collscope}" "$scratch" mpi --delayed 3
