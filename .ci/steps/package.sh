#!/usr/bin/env bash
# collscope as its users get it: packaged, and embedded in another crate. python.sh installs it.
# The builds are in the workspace's target folder, so that dependencies are built once.
set -euo pipefail

root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}

echo "Each feature builds alone (mpi.sh has the mpi feature)"
for feature in comm cuda nccl; do
    cargo check -q -p collscope --no-default-features --features "$feature"
done
tree=$(cargo tree -p collscope --no-default-features --edges normal --prefix none)
if grep -E '^(cudarc|clap|collscope-(algos|formats|cli)) ' <<<"$tree"; then
    echo "the profiler alone must not depend on the above" >&2
    exit 1
fi

echo "The crates package"
cargo package -q --workspace --no-verify

echo "The command runs the demo from any folder"
install -D "$CARGO_TARGET_DIR/release/collscope" "$work/bin/collscope"
(cd / && "$work/bin/collscope" demo --steps 5 --timeout 1m) | grep allreduce >/dev/null

echo "Another crate runs the README's embedding example"
git clone -q "$root" "$work/collscope"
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
