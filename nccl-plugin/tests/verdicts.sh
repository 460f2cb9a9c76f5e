#!/usr/bin/env bash
# Plays every scenario of real NCCL releases (host/release/jobs.c) on four ranks, and checks what
# `collscope analyze` makes of it.
#
#     verdicts.sh BUILD_FOLDER [PATTERN]
set -euo pipefail

build=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cc -O2 -Wall -Wextra -Werror -pthread "$(dirname "$0")"/host/release/*.c -ldl -o "$scratch/jobs"

# check NAME VERDICTS CULPRIT
check() {
    local out=$scratch/$1 rank ranks=()
    for rank in 0 1 2 3; do
        # A rank's input stays open for longer than the timeout, counted from when all four idle.
        # shellcheck disable=SC2094 # one side waits for what the other writes
        {
            until (($(find "$out".said? -size +0 2>/dev/null | wc -l) >= 4)); do sleep 0.2; done
            sleep 2.5
        } | {
            RANK=$rank WORLD_SIZE=4 COLLSCOPE_DIR=$out COLLSCOPE_TIMEOUT=2s \
                "$scratch/jobs" "$build/libcollscope.so" "$1" "$rank" >"$out.said$rank" 2>>"$out.log" ||
                echo "rank $rank failed" >>"$out.failed"
            [[ -s $out.said$rank ]] || echo ended >"$out.said$rank"
        } &
        ranks+=($!)
    done
    wait "${ranks[@]}"
    "$build/collscope" analyze --json "$out" >"$out.json" || true
    jq -e --arg verdicts "$2" --arg culprit "$3" '
        (.verdict | IN($verdicts | split(",")[]))
        and (.culprits | map(tostring)) == [$culprit] - ["-"]
        and (.verdict != "inconclusive" or (.findings[0].details | any(test("NCCL|COLLSCOPE_KERNEL"))))
    ' "$out.json" >/dev/null || echo "the verdict should be $2, with culprit $3" >>"$out.failed"
    if [[ $2 == healthy* ]] && grep -q "timed out" "$out.log"; then
        echo "a healthy job timed out" >>"$out.failed"
    fi
    [[ ! -e $out.failed ]] || { "$build/collscope" analyze "$out" || true; } >>"$out.failed" 2>&1
    rm -rf "$out"
}

count=0
while read -r name verdicts culprit; do
    check "$name" "$verdicts" "$culprit" </dev/null &
    ((++count < 8)) || wait -n
done < <("$scratch/jobs" --list | grep -E "${2:-.}")
wait

shopt -s nullglob
failed=("$scratch"/*.failed)
for file in "${failed[@]}"; do
    echo "$(basename "$file" .failed): $(cat "$file")"
done
echo "$((count - ${#failed[@]})) of $count scenarios are right"
((count > 0 && ${#failed[@]} == 0))
