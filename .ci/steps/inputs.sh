#!/usr/bin/env bash
# Runs the importers' slow tests, and those on other people's files where they are at hand.
# Keeps the speed comparisons working.
set -euo pipefail

outside=${OUTSIDE_CASES:-../shared/cases/outside}
if [[ -d $outside ]]; then
    OUTSIDE_CASES=$(realpath "$outside") cargo test --test import -- --ignored outside::
fi
cargo test --test import -- --ignored damage::
scripts/compare-torchfrtrace.py --peer skip --ranks 8 --entries 300 --repeats 1
scripts/compare-grep.py --megabytes 20 --repeats 1
