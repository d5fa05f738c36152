#!/bin/sh
# released.sh DIR COMMIT: unpack a commit from git history into DIR/source, and
# build its binaries into DIR/bin. DIR/COMMIT appears last, so make can trust it.
set -eu
dir=$1
commit=$2

if ! git rev-parse --git-dir >/dev/null; then
	echo "The released binaries are built from commit $commit, so this must be a git clone." >&2
	exit 1
fi
if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
	cure="git fetch"
	[ "$(git rev-parse --is-shallow-repository)" = false ] || cure="git fetch --unshallow"
	echo "The released binaries are built from commit $commit, which this clone lacks. Run '$cure'." >&2
	exit 1
fi

echo "Building commit $commit into $dir"
rm -rf "$dir"
mkdir -p "$dir/source"
git archive --output "$dir/source.tar" "$commit"
tar -C "$dir/source" -xf "$dir/source.tar"
rm "$dir/source.tar"
# Go would stamp the binaries with the commit of the checkout around them.
CGO_ENABLED=0 go build -C "$dir/source" -buildvcs=false -trimpath -ldflags '-s -w' -o ../bin/ ./cmd/...
touch "$dir/$commit"
