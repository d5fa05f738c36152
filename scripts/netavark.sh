#!/bin/sh
# Print the path of a netavark binary for the benchmark, or nothing.
set -eu
cd "$(dirname "$0")/.."
fetched=$PWD/build/netavark/lib/podman/netavark

for path in "${NETAVARK-}" "$(command -v netavark || true)" /usr/lib/podman/netavark /usr/libexec/podman/netavark "$fetched"; do
	if [ -x "$path" ]; then
		echo "$path"
		exit
	fi
done
if scripts/conda.sh build/netavark netavark "install netavark" >&2; then
	echo "$fetched"
else
	echo "The benchmark will leave netavark out." >&2
fi
