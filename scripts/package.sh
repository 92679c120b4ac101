#!/bin/sh
# Makes a .deb and an .rpm of a binary that runs on this machine. Each requires the glibc that the binary needs.
# Usage: package.sh BINARY DIRECTORY [GLIBC]    With GLIBC, a binary that needs a later one is refused.
set -eu
umask 022

fail() { echo "package: $*" >&2; exit 1; }

[ $# -eq 2 ] || [ $# -eq 3 ] || fail "usage: package.sh BINARY DIRECTORY [GLIBC]"
[ -x "$1" ] || fail "$1 is no program; \`make packages\` builds one"
for tool in dpkg-deb rpmbuild objdump make cc; do
    command -v $tool >/dev/null || fail "there is no $tool; run scripts/setup.sh packages"
done
mkdir -p "$2"
binary=$(realpath "$1")
out=$(realpath "$2")
cd "$(dirname "$0")/.."

version=$("$binary" --version | sed -n 's/^gputally //p' | tr - '~')
[ -n "$version" ] || fail "$binary is not gputally"
glibc=$(objdump -p "$binary" | sed -n 's/.* GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1)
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
"$binary" package-files "$made"
gzip -9n "$made"/man/*
install -D "$binary" "$root/usr/bin/gputally"
strip --strip-debug "$root/usr/bin/gputally"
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
make --quiet deploy/slurm/task-prolog
for item in deploy/*; do
    case $item in
    deploy/gputally.toml) put etc/gputally "$item" ;;
    deploy/slurm | deploy/containers) put usr/lib/gputally "$item" ;;
    *) put usr/share/gputally "$item" ;;
    esac
done
rm "$root/usr/lib/gputally/slurm/task-prolog.c"
find "$root" -name __pycache__ -prune -exec rm -r {} +
chmod -R u=rwX,go=rX "$root"

# The distributions disagree on where zsh looks.
put usr/share/zsh/site-functions "$made/completions/_gputally"
rpmbuild --quiet -bb packaging/gputally.spec --define "_topdir $work/rpm" --define "_tmppath $work" \
    --define "_dbpath $work/rpm/db" --define "_rpmdir $out" --define "package_version $version" --define "staged $root"
mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"

size=$(du -sk "$root" | cut -f 1)
put DEBIAN packaging/deb/*
chmod 755 "$root"/DEBIAN/p*
architecture=$(dpkg --print-architecture)
sed -e "s/@VERSION@/$version-1/; s/@ARCHITECTURE@/$architecture/; s/@GLIBC@/$glibc/; s/@SIZE@/$size/" \
    packaging/deb/control >"$root/DEBIAN/control"
(cd "$root" && find etc -type f -printf '/%p\n' | sort >DEBIAN/conffiles &&
    find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)
deb=$out/gputally_$version-1_$architecture.deb
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$deb" >/dev/null

printf '%s\n' "$deb" "$out/gputally-$version-1.$(uname -m).rpm"
