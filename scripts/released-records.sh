#!/bin/bash
# released-records.sh TEST-BINARY DIR: have the released plugin write the record
# fixtures that DIR lacks. Those that need a link type which this kernel lacks are
# written in the VM.
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")
binary=$(realpath "$1")
mkdir -p "$2"
dir=$(realpath "$2")
cd "$scripts/../test/integration"
write=("$binary" -test.run '^TestWriteReleasedRecords$' -released-records "$dir")

# The guest cannot write to the host's files, so it prints them.
if [[ ${3-} == --guest ]]; then
	LAB_PREBUILT=1 LAB_VM=1 "${write[@]}"
	tar -C "$dir" -cz . | base64 | sed 's/^/archive:/'
	exit
fi

LAB_PREBUILT=1 "$scripts/privileged.sh" "${write[@]}"
if ! output=$("$scripts/vm/boot.sh" "$scripts/released-records.sh" "$binary" "$dir" --guest); then
	echo "$output" >&2
	exit 1
fi
sed -n 's/^archive://p' <<<"$output" | base64 --decode --ignore-garbage | tar -C "$dir" -xz --skip-old-files --no-same-owner
