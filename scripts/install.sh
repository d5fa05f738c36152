#!/bin/sh
# install.sh DIR FILE...: copy programs into DIR. Each is renamed into place, so
# a runtime that starts one meanwhile gets the old or the new, never half.
# The archives hold this script too: sudo ./install.sh /opt/cni/bin bin/*
set -eu
if [ $# -lt 2 ]; then
	echo "Usage: $0 DIR FILE..., as in: sudo $0 /opt/cni/bin bin/*" >&2
	exit 2
fi
dir=$1
shift

umask 022
if ! mkdir -p "$dir" 2>/dev/null || [ ! -w "$dir" ]; then
	echo "Cannot write to $dir. Run this with sudo, or install into another directory." >&2
	exit 1
fi
for file; do
	new=$(mktemp "$dir/.new.XXXXXX")
	trap 'rm -f "$new"' EXIT
	cat "$file" >"$new"
	chmod 755 "$new"
	sync "$new"
	mv -fT "$new" "$dir/${file##*/}"
	echo "Installed $dir/${file##*/}"
done
