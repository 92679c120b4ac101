#!/bin/sh
# Makes a wheel of a binary and the Python API, and prints its path. auditwheel chooses the platform tag, from the
# libraries and symbols that the binary needs.
# Usage: wheel.sh BINARY DIRECTORY
set -eu
umask 022

fail() { echo "wheel: $*" >&2; exit 1; }

[ $# -eq 2 ] || fail "usage: wheel.sh BINARY DIRECTORY"
[ -x "$1" ] || fail "$1 is no program; \`make packages\` builds one"
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$checkout/.tools/wheel/bin/python
[ -x "$python" ] || fail "there is no $python; run scripts/setup.sh packages"
case $(LC_ALL=C readelf --file-header "$1") in
*Machine:*X86-64*) machine=x86_64 ;;
*Machine:*AArch64*) machine=aarch64 ;;
*) fail "$1 is for neither x86-64 nor aarch64" ;;
esac
strip="strip"
[ $machine = "$(uname -m)" ] || strip=$machine-linux-gnu-strip
mkdir -p "$2"
out=$(realpath "$2")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM
install -D "$1" "$work/bin/gputally"
$strip --strip-debug "$work/bin/gputally"
cd "$checkout"
cp -R packaging/wheel/pyproject.toml shim/python/gputally Cargo.toml README.md LICENSE-APACHE LICENSE-MIT "$work"
cd "$work"

# The tools report their progress on standard error.
"$python" -m hatchling build --target wheel 2>log || fail "hatchling failed: $(cat log)"
"$python" -m auditwheel show --json dist/*.whl >audit 2>log || fail "auditwheel failed: $(cat audit log)"
tag=$("$python" -c 'import json; print(json.load(open("audit"))["overall_tag"])')
name=$("$python" -m wheel tags --platform-tag "$tag" dist/*.whl)
mv "dist/$name" "$out"
echo "$out/$name"
