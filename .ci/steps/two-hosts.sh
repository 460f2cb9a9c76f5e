#!/usr/bin/env bash
# `collscope run` on an MPI job across two network namespaces, with a shared folder and without one.
set -euo pipefail

.ci/apt openmpi-bin libopenmpi-dev iproute2 jq
# The namespaces end with the script, as do its processes.
unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc \
    scripts/run-two-hosts.sh "${CARGO_TARGET_DIR:-target}/${PROFILE:-release}/collscope"
