#!/usr/bin/env bash
# Runs the importers' slow tests, and those on other people's files where they are at hand.
# Keeps the speed comparisons working.
set -euo pipefail

.ci/apt strace
outside=${OUTSIDE_CASES:-../shared/cases/outside}
if [[ -d $outside ]]; then
    OUTSIDE_CASES=$(realpath "$outside") cargo test --test import -- --ignored outside::
fi
cargo test --test import -- --ignored damage::
scripts/compare-torchfrtrace.py --peer skip --ranks 8 --entries 300 --repeats 1
scripts/compare-grep.py --megabytes 20 --repeats 1

# The records of a large job are read in parts, and name the same rank as a small one's would.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cargo test --bench large_job -- "$scratch/job" 192 4 2>/dev/null
scripts/measure-scale.py target/release/collscope "$scratch/job" | grep -F 'missing_rank [144]'
[[ $(target/release/collscope export "$scratch/job" --format jsonl --out - 2>/dev/null | wc -l) == $((192 * 33 - 1)) ]]
