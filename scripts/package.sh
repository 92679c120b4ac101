#!/bin/sh
# Makes a .deb and an .rpm of a binary. Each requires the glibc that the binary needs.
# To pack a binary for aarch64 on x86-64, run this under for-aarch64.sh.
# Usage: package.sh BINARY DIRECTORY [GLIBC]    With GLIBC, a binary that needs a later one is refused.
set -eu
umask 022

fail() { echo "package: $*" >&2; exit 1; }

[ $# -eq 2 ] || [ $# -eq 3 ] || fail "usage: package.sh BINARY DIRECTORY [GLIBC]"
[ -x "$1" ] || fail "$1 is no program; \`make packages\` builds one"
for tool in dpkg-deb rpmbuild readelf make cc; do
    command -v $tool >/dev/null || fail "there is no $tool; run scripts/setup.sh packages"
done
mkdir -p "$2"
binary=$(realpath "$1")
out=$(realpath "$2")
cd "$(dirname "$0")/.."

case $(LC_ALL=C readelf --file-header "$binary") in
*Machine:*X86-64*) machine=x86_64 architecture=amd64 ;;
*Machine:*AArch64*) machine=aarch64 architecture=arm64 ;;
*) fail "$binary is for neither x86-64 nor aarch64" ;;
esac
if [ $machine = "$(uname -m)" ]; then
    runner=env strip=strip task_prolog=deploy/slurm/task-prolog
elif [ $machine = aarch64 ] && [ -n "${QEMU_LD_PREFIX-}" ]; then
    runner=qemu-aarch64 strip=aarch64-linux-gnu-strip task_prolog=target/aarch64/task-prolog
else
    fail "$binary is for $machine; pack it on such a machine, or one for aarch64 under scripts/for-aarch64.sh"
fi

version=$($runner "$binary" --version | sed -n 's/^gputally //p' | tr - '~')
[ -n "$version" ] || fail "$binary is not gputally"
glibc=$(LC_ALL=C readelf --version-info "$binary" | sed -n 's/.*Name: GLIBC_\([0-9.]*\) .*/\1/p' | sort -V | tail -n 1)
[ "$(printf '%s\n' "$glibc" "${3-$glibc}" | sort -V | tail -n 1)" = "${3-$glibc}" ] ||
    fail "$binary needs glibc $glibc, which is later than $3; build it under scripts/for-old-glibc.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM
root=$work/root

# Usage: put DIRECTORY FILE...
put() {
    directory=$root/$1
    shift
    mkdir -p "$directory"
    cp -R "$@" "$directory"
}

made=$work/made
$runner "$binary" package-files "$made"
gzip -9n "$made"/man/*
install -D "$binary" "$root/usr/bin/gputally"
$strip --strip-debug "$root/usr/bin/gputally"
# The shim stays byte for byte the one in the binary, which uses no other.
put usr/lib/gputally "$made"/lib/*
put usr/share/man/man1 "$made"/man/*
install -D -m 644 "$made/completions/gputally.bash" "$root/usr/share/bash-completion/completions/gputally"
put usr/share/fish/vendor_completions.d "$made/completions/gputally.fish"

put usr/lib/systemd/system systemd/gputally.service systemd/gputally.socket
install -D -m 644 systemd/gputally.sysusers "$root/usr/lib/sysusers.d/gputally.conf"
put usr/include shim/include/gputally.h
put usr/share/gputally shim/fortran shim/python examples
put usr/share/gputally/proto proto/gputally
put usr/share/doc/gputally README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT docs
for item in deploy/*; do
    case $item in
    deploy/gputally.toml) put etc/gputally "$item" ;;
    deploy/slurm | deploy/containers) put usr/lib/gputally "$item" ;;
    *) put usr/share/gputally "$item" ;;
    esac
done
rm "$root/usr/lib/gputally/slurm/task-prolog.c"
make --quiet $task_prolog
put usr/lib/gputally/slurm $task_prolog
find "$root" -name __pycache__ -prune -exec rm -r {} +
chmod -R u=rwX,go=rX "$root"

# The distributions disagree on where zsh looks.
put usr/share/zsh/site-functions "$made/completions/_gputally"
rpmbuild --quiet -bb --target $machine packaging/gputally.spec --define "_topdir $work/rpm" --define "_tmppath $work" \
    --define "_dbpath $work/rpm/db" --define "_rpmdir $out" --define "package_version $version" --define "staged $root" >/dev/null
mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"

size=$(du -sk "$root" | cut -f 1)
put DEBIAN packaging/deb/*
chmod 755 "$root"/DEBIAN/p*
sed -e "s/@VERSION@/$version-1/; s/@ARCHITECTURE@/$architecture/; s/@GLIBC@/$glibc/; s/@SIZE@/$size/" \
    packaging/deb/control >"$root/DEBIAN/control"
(cd "$root" && find etc -type f -printf '/%p\n' | sort >DEBIAN/conffiles &&
    find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)
deb=$out/gputally_$version-1_$architecture.deb
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$deb" >/dev/null

printf '%s\n' "$deb" "$out/gputally-$version-1.$machine.rpm"
