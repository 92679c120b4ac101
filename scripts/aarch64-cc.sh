#!/bin/sh
# A C compiler for aarch64 with glibc 2.28, which `setup.sh aarch64` fetches.
set -eu

glibc=$(cd "$(dirname "$0")/.." && pwd)/.tools/glibc-2.28-aarch64
root=$glibc/aarch64-conda-linux-gnu/sysroot
# --sysroot alone leaves Debian's own headers, start files and libraries for aarch64 first on gcc's paths.
exec aarch64-linux-gnu-gcc --sysroot="$root" -isystem "$root/usr/include" \
    -B"$root/usr/lib64" -L"$root/usr/lib64" -L"$glibc/lib" -Wl,-rpath-link,"$root/lib64" "$@"
