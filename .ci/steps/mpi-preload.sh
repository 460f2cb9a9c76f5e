#!/usr/bin/env bash
# Profiles unmodified MPI programs under Open MPI and MPICH: ours in C, Fortran and Python, LAMMPS and HPCC.
set -euo pipefail

.ci/apt openmpi-bin libopenmpi-dev mpich libmpich-dev gfortran lammps lammps-examples hpcc
bin=$(.ci/pip mpi4py)
"$bin/python" tests/mpi/check.py "${CARGO_TARGET_DIR:-target}/release/collscope" openmpi mpich
