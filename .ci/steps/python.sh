#!/usr/bin/env bash
# Installs the wheel where there is no PyTorch, and profiles real torchrun jobs with it: on the
# newest PyTorch, and on the oldest that collscope knows.
set -euo pipefail

OLDEST=2.4.1
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

old=${XDG_CACHE_HOME:-$HOME/.cache}/collscope-ci/torch-$OLDEST
CI_VENV=$old .ci/pip "torch==$OLDEST" numpy >/dev/null &
installing=$!
newest=$(.ci/pip torch numpy transformers accelerate auditwheel)
.ci/apt libseccomp2

# Cargo finds the release build up to date.
"$newest/pip" wheel -q --no-deps --wheel-dir "$work" .
wheel=$(echo "$work"/collscope-*-py3-none-manylinux_*.whl)
tag=${wheel##*-}
"$newest/auditwheel" show "$wheel" | tr '\n' ' ' | grep -F "tag: \"${tag%.whl}\"" >/dev/null

echo "The git URL installs too"
built=$(realpath "${CARGO_TARGET_DIR:-target}/release")
PREBUILT_COLLSCOPE=$built "$newest/pip" install -q --target "$work/from-git" "git+file://$root"
PYTHONPATH=$work/from-git "$work/from-git/bin/collscope" --version

bin=$(CI_VENV=$work/venv .ci/pip "$wheel" pytest pyseccomp)
check() {
    local python=$1
    shift
    (cd "$work" && PATH=$bin:$PATH TORCH_PYTHON=$python pytest -q -p no:cacheprovider "$root/python/tests" "$@")
}
check "$newest/python"
wait "$installing"
check "$old/bin/python" -k "every_call or loader"
