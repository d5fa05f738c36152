#!/bin/sh
# install.sh DIR FILE...: copy programs into DIR. Each is renamed into place, so
# a runtime that starts one meanwhile gets the old or the new, never half.
set -eu
dir=$1
shift

umask 022
if ! mkdir -p "$dir" 2>/dev/null || [ ! -w "$dir" ]; then
	echo "Cannot write to $dir. Run 'sudo make install', or set DESTDIR." >&2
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
