#!/bin/sh
# Runs a command on x86-64 with the tools that `setup.sh aarch64` fetches: `cargo` then builds for aarch64 and
# glibc 2.28, and `qemu-aarch64` finds that C library. That `cargo` is a second toolchain, so give the build a
# target directory of its own.
# Usage: for-aarch64.sh COMMAND...
set -eu

checkout=$(cd "$(dirname "$0")/.." && pwd)
rust=$checkout/.tools/rust-aarch64
glibc=$checkout/.tools/glibc-2.28-aarch64
for directory in "$rust" "$glibc"; do
    if [ ! -f "$directory/.recipe" ]; then
        echo "for-aarch64: there is no $directory; put micromamba on PATH and run scripts/setup.sh aarch64" >&2
        exit 1
    fi
done

export PATH="$rust/bin:$PATH" RUSTC="$rust/bin/rustc" CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER="$checkout/scripts/aarch64-cc.sh"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64
export CC_aarch64_unknown_linux_gnu="$checkout/scripts/aarch64-cc.sh" AR_aarch64_unknown_linux_gnu=aarch64-linux-gnu-ar
export QEMU_LD_PREFIX="$glibc/aarch64-conda-linux-gnu/sysroot" QEMU_SET_ENV="LD_LIBRARY_PATH=$glibc/lib"
exec "$@"
