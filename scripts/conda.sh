#!/bin/sh
# conda.sh DIR NAME[=VERSION]: put a program from conda-forge under DIR.
set -eu
dir=$1 spec=$2

if ! command -v micromamba >/dev/null; then
	echo "$spec comes from conda-forge through micromamba, which is not on PATH." >&2
	echo "Install micromamba${3:+, or $3}." >&2
	exit 1
fi
echo "Fetching $spec from conda-forge into $dir"
mkdir -p "$(dirname "$dir")"
rm -rf "$dir"
micromamba create --quiet --yes --prefix "$(realpath -m "$dir")" --override-channels --channel conda-forge "$spec" >/dev/null
