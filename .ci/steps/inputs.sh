#!/usr/bin/env bash
# Reads other people's files where they are at hand, and keeps the speed comparison working.
set -euo pipefail

outside=${OUTSIDE_CASES:-../shared/cases/outside}
if [[ -d $outside ]]; then
    OUTSIDE_CASES=$(realpath "$outside") cargo test --test import -- --ignored
fi
scripts/compare-torchfrtrace.py --peer skip --ranks 8 --entries 300 --repeats 1
