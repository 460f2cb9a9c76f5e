#!/usr/bin/env bash
# collscope as its users get it: packaged, installed from git, and embedded in another crate.
# These are debug builds in the workspace's target folder, so that dependencies are built once.
set -euo pipefail

root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}

echo "Each feature builds alone (mpi.sh has the mpi feature)"
for feature in "" comm cuda nccl; do
    cargo check -q -p collscope --no-default-features --features "$feature"
done
tree=$(cargo tree -p collscope --no-default-features --edges normal --prefix none)
if grep -E '^(cudarc|clap|collscope-(algos|formats|cli)) ' <<<"$tree"; then
    echo "the profiler alone must not depend on the above" >&2
    exit 1
fi

echo "The crates package"
# Cargo caches packaged crates by version and folder, so the folder needs a new name in each run.
ln -s "$(realpath "$CARGO_TARGET_DIR")" "$work/target"
cargo package -q --workspace --target-dir "$work/target"

echo "The installed command runs the demo from any folder"
git clone -q "$root" "$work/collscope"
cargo install -q --debug --locked --root "$work" --git "file://$work/collscope" collscope-cli
(cd / && "$work/bin/collscope" demo --steps 5 --timeout 1m) | grep allreduce >/dev/null

echo "Another crate runs the README's embedding example"
mkdir -p "$work/outside/src"
cat >"$work/outside/Cargo.toml" <<END
[package]
name = "outside"
edition = "2024"

[dependencies]
collscope = { git = "file://$work/collscope", default-features = false }

[profile.dev.package."*"]
debug = false
END
awk '/^```rust/ { inside = 1; next } inside && /^```/ { exit } inside' README.md >"$work/outside/src/main.rs"
COLLSCOPE_DIR=$work/records cargo run -q --manifest-path "$work/outside/Cargo.toml"
"$work/bin/collscope" report "$work/records" | grep allreduce >/dev/null
