#!/usr/bin/env bash
# Gives each report and export to its real consumer: Chromium, Perfetto, promtool, torchfrtrace
# and tmux. Set REPORTS_OUT to a new folder to keep the outputs and the screenshots.
set -euo pipefail

collscope=${BINARY:-$PWD/target/release/collscope}
.ci/apt chromium fonts-dejavu-core tmux
# Only promtool is wanted of this package.
command -v promtool >/dev/null || .ci/apt prometheus
python=$(.ci/pip playwright viztracer==1.1.1)/python
torchfrtrace=$(command -v torchfrtrace || echo "$(.ci/pip torch tabulate numpy)/torchfrtrace")
export PYTHONDONTWRITEBYTECODE=1

scratch=$(mktemp -d)
terminal() { tmux -S "$scratch/tmux" -f /dev/null "$@"; }
trap 'terminal kill-server 2>/dev/null || true; rm -rf "$scratch"' EXIT
out=${REPORTS_OUT:-$scratch/out}
mkdir -p "$out"

# Usage: expect LINES PATTERN FILE
expect() {
    [[ $(grep -Ec -- "$2" "$3") == "$1" ]] || { cat "$3"; echo "expected $1 of $2 in $3"; exit 1; } >&2
}

# Usage: demo NAME STATUS ARGUMENT...
demo() {
    local status=0
    "$collscope" demo --out "$out/$1" "${@:3}" >"$out/$1.log" 2>&1 || status=$?
    ((status <= $2)) || { cat "$out/$1.log" >&2; exit 1; }
}

echo "jobs"
demo healthy 0 --steps 20
demo straggler 1 --steps 5 --fault slow --fault-rank 1
# With short rings, which the export must line up for torchfrtrace.
COLLSCOPE_BUFFER_SIZE=64 demo hang 1 --steps 10 --fault skip --fault-rank 2
declare -A inputs=(
    [healthy]=$out/healthy [straggler]=$out/straggler [hang]=$out/hang
    [torch-chain]=testdata/torch-2.16-gloo/subgroup_chain/pickle
    [torch-p2p]=testdata/torch-2.16-gloo/p2p_healthy/pickle
    [nccl-log]=testdata/logs-synthetic/nccl_short_rank
)
if [[ -n ${OUTSIDE_CASES:-} ]]; then
    inputs[megatron-gpu]=$OUTSIDE_CASES/megatron-nccl/gpu_error_2nd
    inputs[megatron-gil]=$OUTSIDE_CASES/megatron-nccl/lock_gil_1st
fi
for name in "${!inputs[@]}"; do
    "$collscope" report "${inputs[$name]}" --html "$out/$name.html"
    for format in perfetto prometheus torch; do
        "$collscope" export "${inputs[$name]}" --format $format --out "$out/$name.$format"
    done
    promtool check metrics <"$out/$name.prometheus"
done 2> >(grep -v '^wrote ' >&2)

# The demo's ranks exit as soon as an op fails, and a stack of that would say nothing.
expect 0 'Shared::close' "$out/hang.html"

echo "torchfrtrace"
"$torchfrtrace" "$out/hang.torch" >"$out/hang.txt" 2>&1
expect 1 'missing ranks: \{2\}' "$out/hang.txt"
expect 1 'missing ranks' "$out/hang.txt"
"$torchfrtrace" --verbose "$out/torch-p2p.torch" >"$out/torch-p2p.txt" 2>&1
grep -q 'gloo:send' "$out/torch-p2p.txt" || { cat "$out/torch-p2p.txt"; exit 1; }
expect 0 'missing ranks|has errors' "$out/torch-p2p.txt"

echo "Chromium"
# The unit tests make the pages of 1,024 ranks and of hostile names.
REPORT_PAGES=$out cargo test --lib tests:: >"$out/tests.log" 2>&1 || { cat "$out/tests.log"; exit 1; }
"$python" .ci/steps/reports/pages.py "$out" healthy=healthy straggler=straggler:1 hang=missing_rank:2 \
    large-hang=missing_rank:617 large-straggler=straggler:617 hostile-names=missing_rank:1
"$python" .ci/steps/reports/traces.py "$out"/{hang,nccl-log}.perfetto

echo "tmux"
mkdir "$out/live"
terminal new-session -d -s watch -x 80 -y 24 "'$collscope' report '$out/live' --watch --interval 200ms"
terminal new-session -d "'$collscope' demo --steps 5 --fault skip --fault-rank 3 --timeout 60s --out '$out/live'"
for _ in {1..300}; do
    terminal capture-pane -p -t watch >"$out/screen.txt"
    grep -q '^STUCK.*ranks 0-2 in ' "$out/screen.txt" && break
    sleep 0.2
done
expect 1 '^STUCK.*ranks 0-2 in ' "$out/screen.txt"
# Each frame is drawn over the last.
expect 1 '^rank +host' "$out/screen.txt"
