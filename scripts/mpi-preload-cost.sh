#!/usr/bin/env bash
# Measures what the MPI preload adds to a call, beside EZTrace, and to LAMMPS's wall time.
# Needs Debian's openmpi-bin, libopenmpi-dev, eztrace, lammps and lammps-examples.
#
#   scripts/mpi-preload-cost.sh [FOLDER OF THE RELEASE BUILD] [PAIRS OF LAMMPS RUNS]
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
preload=$(realpath "${1:-$root/target/release}")/libcollscope_mpi.so
pairs=${2:-15}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl=self,vader
export COLLSCOPE_DIR=$work/records

mpicc.openmpi -O2 "$root/benches/mpi_preload.c" -o calls -ldl
for _ in 1 2 3; do
    for weight in 100 1; do
        echo -n "collscope, weight $weight: "
        COLLSCOPE_SAMPLING_WEIGHT=$weight mpirun.openmpi -np 1 -x LD_PRELOAD="$preload" ./calls
    done
    echo -n "EZTrace: "
    mpirun.openmpi -np 1 eztrace -t openmpi ./calls 2>/dev/null | grep floor
    rm -rf calls_trace
done

((pairs > 0)) || exit 0
sed 's/^run.*/run 2000/' /usr/share/lammps/examples/melt/in.melt >in.melt
milliseconds() {
    local start
    start=$(date +%s%N)
    mpirun.openmpi -np 2 -x LD_PRELOAD="$1" lmp -in in.melt -log none -screen none
    echo $((($(date +%s%N) - start) / 1000000))
}
for ((pair = 0; pair < pairs; pair++)); do
    echo "$(milliseconds "") $(milliseconds "$preload") $(milliseconds "")"
done >runs
quartiles() { sort -g | awk '{ v[NR] = $1 } END { print v[int(NR / 4) + 1], v[int(NR / 2) + 1], v[int(3 * NR / 4) + 1] }'; }
echo "LAMMPS, quartiles of wall time in ms without the preload: $(cut -d' ' -f1 runs | quartiles)"
echo "with it, over the mean of the runs before and after: $(awk '{ print 2 * $2 / ($1 + $3) }' runs | quartiles)"
echo "the noise, as the run after over the run before: $(awk '{ print $3 / $1 }' runs | quartiles)"
