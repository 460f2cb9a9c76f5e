#!/usr/bin/env bash
# Fuzzes each parser with libFuzzer, starting from the test inputs. Needs stable Rust, C++, and a
# release build of collscope, which writes some of those inputs.
# usage: formats/fuzz/run.sh [SECONDS_EACH] [PARSER...]
# An input that crashes lands in formats/fuzz/findings.
set -euo pipefail

cd "$(dirname "$0")"
seconds=${1:-20}
parsers=("${@:2}")
((${#parsers[@]})) || parsers=(
    record call-log pickle json nccl watchdog rccl-text rccl-binary rccl-json kineto jsonl console archive
)
data=../../testdata
host=$(rustc -vV | sed -n 's/^host: //p')

coverage=(level=4 inline-8bit-counters pc-table trace-compares)
RUSTFLAGS="-Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-}" \
    cargo build --quiet --release --target "$host"

made=target/seeds
collscope=${COLLSCOPE:-../../target/release/collscope}
rm -rf $made
COLLSCOPE_CALL_LOG=true COLLSCOPE_BUFFER_SIZE=4 COLLSCOPE_SAMPLE_CAPACITY=2 COLLSCOPE_SAMPLING_WEIGHT=50 \
    "$collscope" demo --ranks 2 --steps 1 --out $made >/dev/null 2>&1
"$collscope" export $data/torch-2.16-gloo/p2p_stall/json --format jsonl --out $made/calls.jsonl 2>/dev/null
./sparse.py $made/*.record
for trace in "$data"/kineto/slow_rank/traces/*; do
    gzip -dc "$trace" | python3 -c 'import json, sys; trace = json.load(sys.stdin); del trace["traceEvents"][40:]; print(json.dumps(trace))' \
        >"$made/$(basename "$trace" .gz)"
done
tar -cf $made/logs.tar -C $data/dialects watchdog-subgroup.log
python3 -m zipfile -c $made/logs.zip $data/dialects/watchdog-subgroup.log

seeds() {
    case $1 in
    record) echo $made/*.record ;;
    call-log) echo $made/*.calls ;;
    pickle) echo $data/torch-*/*/pickle/*_[01] $data/dialects/*.pickle ;;
    json) echo $data/torch-*/*/json/*_1.json $data/dialects/torch*.json ;;
    nccl) echo $data/logs-synthetic/nccl_size*/*.log $data/dialects/nccl*.log ;;
    watchdog) echo $data/logs-synthetic/watchdog*/*.log $data/dialects/watchdog*.log $data/torch-behaviour/*/*.log ;;
    rccl-text) echo $data/logs-synthetic/*/text/*.700[03].* $data/dialects/rccl*.txt ;;
    rccl-binary) echo $data/logs-synthetic/*/binary/*.700[03].* ;;
    rccl-json) echo $data/dialects/rccl*.json ;;
    kineto) echo $made/*.trace.json ;;
    jsonl) echo $made/*.jsonl ;;
    console) echo $data/causes-*/*/*.log ;;
    archive) echo $made/logs.* $data/dialects/*.xz ;;
    *) echo "unknown parser $1" >&2 && return 1 ;;
    esac
}

mkdir -p findings
failed=0
for parser in "${parsers[@]}"; do
    corpus=target/corpus/$parser
    mkdir -p "$corpus"
    list=$(seeds "$parser")
    read -ra files <<<"$list"
    for i in "${!files[@]}"; do
        cp "${files[i]}" "$corpus/one-$i"
        { cat "${files[i - 1]}" && printf '<FILE>' && cat "${files[i]}"; } >"$corpus/two-$i"
    done
    TMPDIR=/dev/shm RAYON_NUM_THREADS=1 "target/$host/release/collscope-fuzz" "$corpus" \
        -max_total_time="$seconds" -max_len="$([[ $parser == @(record|kineto) ]] && echo 65536 || echo 12288)" -timeout=10 -rss_limit_mb=1024 \
        -artifact_prefix="findings/$parser-" >"target/$parser.log" 2>&1 || failed=1
    echo "$parser: $(grep -E -m1 -A1 '^Done|panicked|ERROR' "target/$parser.log")"
done
exit $failed
