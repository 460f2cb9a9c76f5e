#!/usr/bin/env bash
# The C library as its users get it: the header, pkg-config, CMake, the examples, and the tests
# under AddressSanitizer.
set -euo pipefail

.ci/apt cbindgen cmake make g++ pkg-config jq mpich libmpich-dev
root=$PWD
target=$(realpath "${CARGO_TARGET_DIR:-target}")
built=$target/${PROFILE:-release}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$root/scripts/c-header.sh" --check

echo "Installed by hand, as docs/run.md says"
install -D "$built/collscope" prefix/bin/collscope
mkdir prefix/lib
cp -a "$built"/{lib*collscope*.so,include,pkgconfig,cmake} prefix/lib
cp -aL "$built/python" prefix/lib
PATH=$work/prefix/bin:$PATH
collscope paths --json | jq -e 'all(.[]; . != null)' >/dev/null
PKG_CONFIG_PATH=$(collscope paths --json | jq -r .pkg_config)
export PKG_CONFIG_PATH
read -ra flags < <(pkg-config --cflags --libs collscope)
strict=(-Wall -Wextra -Wconversion -Wshadow -pedantic -Werror)

records_a_thousand_ops() {
    COLLSCOPE_DIR=$1.records "$1"
    collscope report "$1.records" >"$1.report"
    grep -q '^1 rank, 1,000 ops' "$1.report" && grep -q '^mccl "dp"' "$1.report"
}

echo "The examples, through pkg-config and CMake"
cc -std=c99 "${strict[@]}" "$root/examples/c/embed.c" "${flags[@]}" -o embed-c
records_a_thousand_ops ./embed-c
c++ -std=c++17 -fno-exceptions "${strict[@]}" "$root/examples/c/embed.cc" "${flags[@]}" -o embed-cc
records_a_thousand_ops ./embed-cc
cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.16)
project(embed C)
find_package(collscope 0.1 REQUIRED)
add_executable(embed "$root/examples/c/embed.c")
target_link_libraries(embed PRIVATE collscope::collscope)
END
cmake -B build -Dcollscope_DIR="$(collscope paths --json | jq -r .cmake)" >/dev/null
cmake --build build >/dev/null
records_a_thousand_ops build/embed

echo "The tests, under AddressSanitizer"
sanitized=(c++ -std=c++17 -g "-fsanitize=address,undefined" -fno-sanitize-recover=all -pthread)
for program in api ctran_sites; do
    "${sanitized[@]}" "$root/capi/tests/$program.cc" "${flags[@]}" -ldl -o "$program"
    for case in $("./$program"); do
        COLLSCOPE_DIR=records "./$program" "$case" 2>log || { echo "$case failed" && cat log && exit 1; }
    done
done
collscope run --out sanitized -- ./api a_sample_says_what_the_op_was

echo "GPU timing, on the stand-in driver that cargo test has built"
standin=$(find "$target/tmp/cuda-standin" -name built -printf '%T@ %h\n' | sort -n | tail -n 1)
c++ -std=c++17 "$root/capi/tests/gpu.cc" "${flags[@]}" -ldl -o gpu
COLLSCOPE_DIR=records LD_LIBRARY_PATH=${standin#* } ./gpu

echo "The C API, the MPI preload and the NCCL plugin in one process have one record and one watchdog"
mpicc.mpich "$root/capi/tests/one_profiler.c" "${flags[@]}" -ldl -o one_profiler
COLLSCOPE_KERNEL_EVENTS=false collscope run --out together -- ./one_profiler
records=(together/*.record)
((${#records[@]} == 1))
collscope report together >together.report
for library in mccl mpi nccl; do grep -q "^$library " together.report; done
