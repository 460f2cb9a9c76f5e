#!/usr/bin/env bash
# The flight record's slow test, and its test on a disk that is really full, which needs root.
set -euo pipefail

cargo test --test embedding -- --ignored after_200_random_kills

if unshare --mount true 2>/dev/null; then
    unshare --mount cargo test --test embedding -- --ignored a_really_full_disk
else
    echo "skipped: cannot mount a file system"
fi
