#!/usr/bin/env bash
# Writes capi/include/collscope.h with cbindgen. With --check, fails if that file is stale.
set -euo pipefail
cd "$(dirname "$0")/../capi"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# In the order of the header. Debian 12's cbindgen is older than `#[unsafe(no_mangle)]`.
for module in codes profiler ffi comm op_args op gpu callbacks samples; do
    sed 's/#\[unsafe(no_mangle)\]/#[no_mangle]/; /^\/\/!/d; /^#!\[/d' "src/api/$module.rs"
done >"$work/api.rs"
cbindgen --quiet --config cbindgen.toml --output "$work/collscope.h" "$work/api.rs"

if [[ ${1:-} != --check ]]; then
    cp "$work/collscope.h" include/collscope.h
elif ! diff -u include/collscope.h "$work/collscope.h"; then
    echo "capi/include/collscope.h is stale: run scripts/c-header.sh" >&2
    exit 1
fi
