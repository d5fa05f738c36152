#!/bin/sh
# need.sh GROUP...: install the system packages that a make target lacks.
# It prints nothing and asks for no password when they are all there.
set -eu
PATH=$PATH:/usr/sbin:/sbin

# Each word is package:program. Looking for the program, rather than asking
# dpkg, lets other distributions pass once the tools are installed by hand.
wants() {
	case $1 in
	demo) echo iproute2:ip iptables:iptables util-linux:unshare mount:mount busybox-static:busybox ;;
	demo-cluster) wants demo
		echo nftables:nft jq:jq ;;
	test) wants demo-cluster
		echo conntrack:conntrack dnsmasq-base:dnsmasq ethtool:ethtool ipset:ipset kmod:modprobe procps:sysctl python3:python3
		echo dnsperf:dnsperf musl-tools:musl-gcc wireguard-go:wireguard-go wireguard-tools:wg ;;
	vm) wants test
		echo qemu-system-x86:qemu-system-x86_64 xz-utils:xz zstd:zstd ;;
	packaging) wants demo
		echo git:git systemd:systemd-analyze rpm:rpm ;;
	hosts) echo gcc:gcc ;;
	lint) echo shellcheck:shellcheck ;;
	*) echo "need.sh: unknown group '$1'; use demo, demo-cluster, test, vm, hosts, packaging or lint" >&2; exit 2 ;;
	esac
}

missing=
for group; do
	words=$(wants "$group")
	for word in $words; do
		command -v "${word#*:}" >/dev/null || missing="$missing ${word%:*}"
	done
done
# shellcheck disable=SC2086 # a list of words
missing=$(printf '%s\n' $missing | sort -u | xargs)
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
	echo "Install your distribution's equivalents of these Debian packages: $missing" >&2
	exit 1
fi
echo "Installing missing system packages: $missing"
# shellcheck disable=SC2086
exec "$(dirname "$0")/apt.sh" install --no-install-recommends $missing
