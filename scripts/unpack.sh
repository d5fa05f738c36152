#!/bin/sh
# unpack.sh DIR PACKAGE...: unpack distribution packages into DIR without
# installing them. DIR appears whole or not at all, so make can trust it.
set -eu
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
download() { (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@"); }
if ! download "$@" 2>/dev/null; then
	echo "Refreshing the package lists"
	"$(dirname "$0")/apt.sh" check
	download "$@"
fi
for deb in "$work"/*.deb; do
	dpkg-deb -x "$deb" "$work/root"
done
rm -rf "$dir"
mv "$work/root" "$dir"
