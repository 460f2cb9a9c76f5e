#!/usr/bin/env bash
# Runs tests under AddressSanitizer, the C programs that load the library among them.
# Needs a nightly toolchain. It fails if the sanitizer reports anything, and only lists failed tests:
# a few measure a process's memory or count on the size of a function.
# usage: scripts/sanitize.sh [ARGUMENTS_OF_CARGO_TEST...]
set -euo pipefail
cd "$(dirname "$0")/.."

host=$(rustc +nightly -vV | sed -n 's/^host: //p')
runtime=$(rustc +nightly --print sysroot)/lib/rustlib/$host/lib/librustc-nightly_rt.asan.a
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target/sanitize}
own=$CARGO_TARGET_DIR/linking
mkdir -p "$own"
rm -f "$own"/report.*

# The options are linked in, since tests clear their children's environment. The profiler keeps its
# memory until the process ends, and tests raise fatal signals on purpose.
options=detect_leaks=0:handle_segv=0:handle_sigbus=0:handle_sigfpe=0:log_path=$own/report
echo "const char *__asan_default_options(void) { return \"$options\"; }" | gcc -x c -c -o "$own/options.o" -
for pair in cc:gcc c++:g++; do
    cat >"$own/${pair%:*}" <<END
#!/usr/bin/env bash
case " \$* " in
*" -shared "* | *" -c "* | *" -E "* | *" -static "* | *" -fsyntax-only "*) exec ${pair#*:} "\$@" ;;
*.rlib*) exec ${pair#*:} "\$@" "$own/options.o" ;;
*) exec ${pair#*:} "\$@" -x none "$own/options.o" -rdynamic -Wl,--whole-archive "$runtime" -Wl,--no-whole-archive -lm -lstdc++ ;;
esac
END
    chmod +x "$own/${pair%:*}"
done

# Those that reach unsafe code, but for `run`: it would preload the sanitized library into a plain shell.
tests=(c_api cuda embedding host jobs plugin replay runner)
PATH=$own:$PATH RUSTFLAGS=-Zsanitizer=address \
    cargo +nightly test --target "$host" --lib "${tests[@]/#/--test=}" --no-fail-fast "$@" 2>&1 |
    tee "$own/tests.log" | grep -E '^(error|test result|test .*FAILED)' || true
grep -q '^test result' "$own/tests.log" || { echo "no test ran: see $own/tests.log" && exit 1; }
! grep -s -A30 'ERROR: AddressSanitizer' "$own"/report.* "$own/tests.log" | grep .
