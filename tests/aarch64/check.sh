#!/bin/sh
# Checks that the product compiles for aarch64, and runs the shim that this builds under qemu.
set -eu
cd "$(dirname "$0")/../.."
checkout=$PWD

fail() { echo "aarch64: $*" >&2; exit 1; }

if [ "$(uname -m)" != x86_64 ] || ! command -v micromamba >/dev/null; then
    echo "aarch64 (skipped: needs micromamba on x86-64)"
    [ -z "${CI-}" ]
    exit
fi
scripts/setup.sh aarch64

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM

# Even a check runs cli/build.rs, which builds the shim in full. The settings only save time.
CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=0 CARGO_PROFILE_DEV_DEBUG_ASSERTIONS=false CARGO_PROFILE_DEV_OVERFLOW_CHECKS=false \
    scripts/for-aarch64.sh cargo check --locked -p gputally --target-dir target/aarch64 \
    --message-format json-render-diagnostics >"$work/messages"
shim=$(sed -n 's/.*\["GPUTALLY_SHIM","\([^"]*\)"\].*/\1/p' "$work/messages")
[ -f "$shim" ] || fail "the build named no shim"
make --quiet target/aarch64/task-prolog

# An import that the shim has only on aarch64 could keep every program of a job from starting.
for name in $(aarch64-linux-gnu-nm --dynamic --undefined-only --format=just-symbols "$shim"); do
    grep -qwF -- "$name" tests/e2e/shim_library.rs || fail "the shim imports $name, which shim_library.rs does not list"
done

cd "$work"
compile() { "$checkout/scripts/aarch64-cc.sh" -O1 -Wall -Wextra -Werror "$checkout/tests/aarch64/calls.c" "$@"; }
compile -DLIBRARY -shared -fPIC -o libserial.so
compile -I"$checkout/shim/include" -pthread "$work/libserial.so" -ldl -o calls

# qemu looks for a file under its prefix first, so the shim reads the clock source there. Only the second makes it
# use the cycle counter.
for source in jiffies arch_sys_counter; do
    mkdir -p $source/sys/devices/system/clocksource/clocksource0
    echo $source >$source/sys/devices/system/clocksource/clocksource0/current_clocksource
    for name in lib lib64; do ln -s "$checkout/.tools/glibc-2.28-aarch64/aarch64-conda-linux-gnu/sysroot/lib64" $source/$name; done
    env -iC $source PATH="$PATH" timeout 60 qemu-aarch64 -L "$work/$source" -E LD_PRELOAD="$shim" ../calls ||
        fail "the shim failed under qemu, with the clock source $source"
done
echo "aarch64: ok"
