#!/bin/sh
# check-api.sh APIDIFF SOURCE: fail if the API of pkg/ has changed incompatibly
# since the release whose source is in the directory SOURCE. Additions pass.
set -eu
apidiff=$(realpath "$1")
source=$(realpath "$2")
cd "$(dirname "$0")/.."
released=$(mktemp)
trap 'rm -f "$released"' EXIT

# With the build's -trimpath, apidiff shares its compiled packages.
GOFLAGS="$(go env GOFLAGS) -trimpath"
export GOFLAGS
# -m takes every package below a path, so it also notices one that is gone.
packages=$(go list -m)/pkg
(cd "$source" && "$apidiff" -m -w "$released" "$packages")

# apidiff exits with 0 whatever it finds.
changes=$("$apidiff" -m -incompatible "$released" "$packages")
if [ -n "$changes" ]; then
	printf '%s\n' "These changes to pkg/ would break programs written for the last release:" "$changes" \
		"Keep the released names and signatures, and add new ones beside them." >&2
	exit 1
fi
echo "pkg/ is compatible with the last release."
