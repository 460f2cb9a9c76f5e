#!/usr/bin/env bash
# The manual's links lead somewhere, its flags exist, and its self-contained commands run.
set -euo pipefail

.ci/apt openmpi-bin lammps lammps-examples
tests/manual.py "${CARGO_TARGET_DIR:-target}/release"
