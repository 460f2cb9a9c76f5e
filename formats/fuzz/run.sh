#!/usr/bin/env bash
# Fuzzes each parser with libFuzzer, starting from the test inputs. Needs only stable Rust and C++.
# usage: formats/fuzz/run.sh [SECONDS_EACH] [PARSER...]
# An input that crashes lands in formats/fuzz/findings.
set -euo pipefail

cd "$(dirname "$0")"
seconds=${1:-20}
parsers=("${@:2}")
((${#parsers[@]})) || parsers=(pickle json nccl watchdog rccl-text rccl-binary rccl-json)
data=../../testdata
host=$(rustc -vV | sed -n 's/^host: //p')

coverage=(level=4 inline-8bit-counters pc-table trace-compares)
RUSTFLAGS="-Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-}" \
    cargo build --quiet --release --target "$host"

seeds() {
    case $1 in
    pickle) echo $data/torch-*/*/pickle/*_[01] $data/dialects/*.pickle ;;
    json) echo $data/torch-*/*/json/*_1.json $data/dialects/torch*.json ;;
    nccl) echo $data/logs-synthetic/nccl_size*/*.log $data/dialects/nccl*.log ;;
    watchdog) echo $data/logs-synthetic/watchdog*/*.log $data/dialects/watchdog*.log ;;
    rccl-text) echo $data/logs-synthetic/*/text/*.700[03].* $data/dialects/rccl*.txt ;;
    rccl-binary) echo $data/logs-synthetic/*/binary/*.700[03].* ;;
    rccl-json) echo $data/dialects/rccl*.json ;;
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
        -max_total_time="$seconds" -max_len=8192 -timeout=10 -rss_limit_mb=1024 \
        -artifact_prefix="findings/$parser-" >"target/$parser.log" 2>&1 || failed=1
    echo "$parser: $(grep -E -m1 -A1 '^Done|panicked|ERROR' "target/$parser.log")"
done
exit $failed
