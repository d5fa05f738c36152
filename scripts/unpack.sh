#!/bin/sh
# unpack.sh [--with-dependencies] DIR PACKAGE...: unpack distribution packages
# into DIR without installing them, and with the option also those that they need
# and this machine lacks, so that DIR/usr can be laid over /usr. DIR appears whole
# or not at all, so make can trust it.
set -eu
dependencies() { :; }
merged=
if [ "$1" = --with-dependencies ]; then
	dependencies() { apt-get --simulate --no-install-recommends install "$@" | awk '$1 == "Inst" { print $2 }'; }
	merged="bin sbin lib lib64"
	shift
fi
dir=$1
shift

if ! command -v apt-get >/dev/null; then
	echo "$dir is made from the Debian or Ubuntu packages: $*. There is no apt-get here; unpack them there by hand." >&2
	exit 1
fi
echo "Unpacking $* into $dir (not installing)"
mkdir -p "$(dirname "$dir")"
work=$(mktemp -d "$dir.XXXXXX")
trap 'rm -rf "$work"' EXIT

# The files belong to the caller, so apt has no need to drop to its own user.
# shellcheck disable=SC2046 # a list of words
download() { (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@" $(dependencies "$@")); }
if ! download "$@" 2>/dev/null; then
	echo "Refreshing the package lists"
	"$(dirname "$0")/apt.sh" check
	download "$@"
fi
for deb in "$work"/*.deb; do
	dpkg-deb -x "$deb" "$work/root"
done
# Packages still put files in /lib and the like, which on the machine are links into /usr.
for top in $merged; do
	if [ -d "$work/root/$top" ]; then
		cp -a "$work/root/$top" "$work/root/usr/"
		rm -r "${work:?}/root/$top"
	fi
done
rm -rf "$dir"
mv "$work/root" "$dir"
