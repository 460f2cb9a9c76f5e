#!/usr/bin/env bash
# The flight record's test on a disk that is really full, which needs root to mount one.
set -euo pipefail

if unshare --mount true 2>/dev/null; then
    unshare --mount cargo test --test embedding -- --ignored a_really_full_disk
else
    echo "skipped: cannot mount a file system"
fi
