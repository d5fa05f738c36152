#!/bin/sh
# apt.sh ARG...: refresh the package lists and run apt-get, as root.
set -eu

sudo=
if [ "$(id -u)" != 0 ]; then
	sudo=sudo
	if ! command -v sudo >/dev/null; then
		echo "There is no sudo here. As root, run: apt-get update && apt-get $*" >&2
		exit 1
	fi
fi

apt_get() {
	$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 "$@" >/dev/null
}

# One unreachable source fails the update, and may not be the one that we need.
apt_get update || echo "apt-get update failed; trying the package lists as they are" >&2
apt_get "$@"
