#!/bin/sh
# privileged.sh COMMAND...: run a command that builds network namespaces.
# It runs as the caller if that is root or can use user namespaces, and through
# sudo otherwise, or if LAB_ROOT is set. As `go test -exec`, it keeps the compiler
# away from root.
set -eu
PATH=$PATH:/usr/sbin:/sbin

[ "$(id -u)" != 0 ] || exec "$@"

if [ -n "${LAB_ROOT-}" ]; then
	why="Container runtimes need the real root"
	cure=
# Ubuntu may exempt unshare(1) from this restriction, but never a test binary.
elif [ "$(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2>/dev/null)" = 1 ]; then
	why="AppArmor restricts user namespaces here"
	cure="sysctl kernel.apparmor_restrict_unprivileged_userns=0"
elif ! unshare -Urnmpf --mount-proc true 2>/dev/null; then
	why="User namespaces are not allowed here"
	cure="sysctl user.max_user_namespaces=15000 kernel.unprivileged_userns_clone=1"
# The kernel loads most modules on demand, but these only for the real root.
elif ! unshare -Urnm sh -ec 'mount -t tmpfs tmpfs /run
	test -d /proc/sys/net/bridge
	iptables-legacy -t nat -S
	ip6tables-legacy -t nat -S' >/dev/null 2>&1; then
	why="Kernel modules are missing that a user namespace cannot load"
	cure="modprobe -a br_netfilter iptable_nat ip6table_nat"
else
	exec "$@"
fi

if ! command -v sudo >/dev/null; then
	echo "$why, and there is no sudo. Run this as root${cure:+, or have root run: $cure}" >&2
	exit 1
fi
echo "$why, so this runs through sudo.${cure:+ To do without it, have root run: $cure}" >&2
exec sudo --preserve-env=LAB_PREBUILT,LAB_SAMPLE,LAB_STREAM,NETAVARK,NOMAD_BIN env PATH="$PATH" "$@"
