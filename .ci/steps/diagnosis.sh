#!/usr/bin/env bash
# Scores the verdicts on every case with a known answer, and on 10,000 simulated jobs.
set -euo pipefail

cases=(testdata)
outside=${OUTSIDE_CASES:-../shared/cases/outside}
[[ -d $outside ]] && cases+=("$outside")
scripts/score.py target/release/collscope "${cases[@]}"
cargo test --release -p collscope-analysis --test diagnosis -- --ignored ten_thousand_random_jobs
