#!/bin/sh
# Runs a build with a `cc` that compiles and links against glibc 2.28, which `setup.sh packages` fetches.
# Cargo does not notice the change of compiler, so give the build a target directory of its own.
# Usage: for-old-glibc.sh COMMAND...
set -eu

OLD_GLIBC=$(cd "$(dirname "$0")/.." && pwd)/.tools/glibc-2.28
OLD_GLIBC_ROOT=$OLD_GLIBC/$(uname -m)-conda-linux-gnu/sysroot
if [ ! -d "$OLD_GLIBC_ROOT" ]; then
    echo "for-old-glibc: there is no $OLD_GLIBC_ROOT; put micromamba on PATH and run scripts/setup.sh packages" >&2
    exit 1
fi

directory=$(mktemp -d)
trap 'rm -r "$directory"' EXIT
trap 'exit 1' HUP INT TERM
# --sysroot alone leaves the system's own start files and libraries first on gcc's path.
cat >"$directory/cc" <<'END'
#!/bin/sh
exec gcc --sysroot="$OLD_GLIBC_ROOT" -B"$OLD_GLIBC_ROOT/usr/lib64" -L"$OLD_GLIBC_ROOT/usr/lib64" -L"$OLD_GLIBC/lib" "$@"
END
chmod +x "$directory/cc"
export OLD_GLIBC OLD_GLIBC_ROOT
PATH=$directory:$PATH CC=cc "$@"
