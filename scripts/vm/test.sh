#!/bin/bash
# test.sh BINARY PATTERN: in the guest, run the tests that match the pattern.
# Those named TestVMAlone... load and unload modules, which every namespace
# shares, so they run first and one at a time.
set -euo pipefail
binary=$1 pattern=$2
export LAB_PREBUILT=1 LAB_VM=1

# A pattern is a test's name, then those of its subtests after slashes.
top=${pattern%%/*}
subtests=${pattern#"$top"}
names=$("$binary" -test.list "$top")
if [[ -z $names ]]; then
	echo "No test matches $pattern." >&2
	exit 1
fi

status=0
for name in $names; do
	[[ $name != TestVMAlone* ]] || "$binary" -test.v -test.timeout 10m -test.parallel 1 -test.run "^$name\$$subtests" || status=1
done
if grep -qv ^TestVMAlone <<<"$names"; then
	"$binary" -test.v -test.timeout 20m -test.run "$pattern" -test.skip ^TestVMAlone || status=1
fi
exit $status
