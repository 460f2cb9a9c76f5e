#!/usr/bin/env bash
# Scores the verdicts on every case with a known answer.
set -euo pipefail

cases=(testdata)
outside=${OUTSIDE_CASES:-../shared/cases/outside}
[[ -d $outside ]] && cases+=("$outside")
scripts/score.py target/release/collscope "${cases[@]}"
