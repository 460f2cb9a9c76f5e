#!/usr/bin/env bash
# The GPU check: runs the tests on the real driver, and measures against the speed targets.
#
#     run.sh [LOG_FOLDER]
#
# Exits 0 if all passed and every target was met, 1 if not, and 2 if there is no usable GPU.
# The steps' time limits add up to under 8 minutes.
set -uo pipefail

here=$(cd "$(dirname "$0")" && pwd)
logs=${1:-gpu-check-logs}
mkdir -p "$logs" || exit 2
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
: >"$logs/steps.log"
: >"$logs/targets.log"

export CUDA_DEVICE_MAX_CONNECTIONS=32
# Every rank is on this machine.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
collscope=$here/collscope
tests=("$here/gpu-tests" --test-threads 1)
summary=()
status=0

note() {
    summary+=("$(printf '%-32s %s' "$1" "$2")")
    echo "${summary[-1]}" >&2
}

# step NAME SECONDS COMMAND...
step() {
    local name=$1 limit=$2 since=$SECONDS outcome=passed
    shift 2
    timeout --kill-after 2 "$limit" "$@" >"$scratch/output" 2>&1
    case $? in
    0) ;;
    124 | 137) outcome="FAILED: out of time" ;;
    *) outcome=FAILED ;;
    esac
    { echo "===== $name: $*" && cat "$scratch/output"; } >>"$logs/steps.log"
    [[ $outcome == passed ]] || { status=1 && tail -n 12 "$scratch/output" >&2; }
    note "$name" "$outcome ($((SECONDS - since)) s)"
}

has_nccl() {
    timeout 10 "$collscope" bench --backend nccl --ranks 1 -e 8 -n 1 >>"$logs/steps.log" 2>&1
    (($? != 2))
}

# A Python environment often has the machine's only NCCL.
use_pythons_nccl() {
    local folder
    folder=$(python3 -c 'import nvidia.nccl as n; print(list(n.__path__)[0] + "/lib")' 2>/dev/null) &&
        export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} && has_nccl
}

# Two processes under the plugin. NCCL refuses two ranks on one GPU unless they seem to be on two
# hosts, and tells a plugin nothing about a communicator of one rank.
# shellcheck disable=SC2317,SC2329 # `step` runs it, in another shell
run_under_plugin() {
    local rank ranks=() report
    for rank in 0 1; do
        COLLSCOPE_RANK=$rank COLLSCOPE_WORLD_SIZE=2 COLLSCOPE_JOB=gpu-check-$$ NCCL_HOSTID=host$rank \
            COLLSCOPE_RENDEZVOUS_DIR=$scratch COLLSCOPE_DIR=$scratch/plugin NCCL_MAX_CTAS=4 \
            NCCL_PROFILER_PLUGIN=$here/libnccl_profiler_collscope.so \
            "$collscope" bench --backend nccl -b 1K -e 1M -f 32 -n 5 -w 1 --out "$scratch/app" &
        ranks+=($!)
    done
    wait "${ranks[0]}" && wait "${ranks[1]}" || return 1
    # Ranks that take turns on one GPU may well look like stragglers.
    "$collscope" analyze "$scratch/plugin" >"$scratch/verdict"
    cat "$scratch/verdict"
    grep -E '^(healthy|straggler)' "$scratch/verdict" || return 1
    report=$("$collscope" report "$scratch/plugin" --json | tr -d ' \n') || return 1
    echo "$report"
    [[ $report == *'"ranks":2,'* && $report =~ \"p50_us\":[0-9] ]]
}

nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null | tee "$logs/gpus.log"
# This also has the driver compile the kernels, which it then caches.
timeout 20 "$collscope" bench --backend cuda --ranks 1 -e 8 -n 1 >>"$logs/steps.log"
(($? == 2)) && exit 2

step "speed targets" 40 "${tests[@]}" --ignored --nocapture targets::
grep '^|' "$scratch/output" >"$logs/targets.log"
grep -q MISSED "$logs/targets.log" && status=1
step "tests" 65 "${tests[@]}" --skip nccl::
step "example" 5 "$here/embed_cuda"
step "demo, 4 ranks" 10 "$collscope" demo --backend cuda --ranks 4 --steps 10 --out "$scratch/demo"

if has_nccl || use_pythons_nccl; then
    step "nccl backend" 25 "${tests[@]}" nccl::
    export -f run_under_plugin
    export here scratch collscope
    step "nccl, 2 ranks, with the plugin" 25 bash -c run_under_plugin
else
    note "nccl backend and plugin" "skipped: no NCCL"
fi

if python3 -c 'import torch.distributed as d; assert d.is_nccl_available()' 2>/dev/null; then
    step "PyTorch with the plugin" 150 python3 "$here/nccl_torch.py" "$here" "$scratch/torch"
else
    note "PyTorch with the plugin" "skipped: no PyTorch with NCCL"
fi

if sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
    sanitize=("$sanitizer" --error-exitcode 1 --report-api-errors no --tool)
    step "memcheck" 35 "${sanitize[@]}" memcheck "${tests[@]}" collectives:: thousand_replays --skip processes
    step "racecheck" 15 "${sanitize[@]}" racecheck "${tests[@]}" any_alignment
    step "synccheck" 10 "${sanitize[@]}" synccheck "${tests[@]}" any_alignment
else
    note "compute-sanitizer" "skipped: not installed"
fi

echo
cat "$logs/gpus.log" "$logs/targets.log"
printf '%s\n' "" "${summary[@]}" "" "Logs are in $logs."
exit "$status"
