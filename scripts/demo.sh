#!/bin/sh
# Attach a container with conflist/bridge.conflist, fetch a page from it through
# a mapped port, find its other port closed, and detach it. `make demo` builds what this needs.
set -eu
cd "$(dirname "$0")/.."
PATH=$PWD/build/cni:$PATH:/usr/sbin:/sbin
# The packaging checks run the same steps with installed files.
plugins=${DEMO_PLUGIN_DIR:-$PWD/bin}
conflist=${DEMO_CONFLIST:-conflist/bridge.conflist}

# Start again as process 1 of a throwaway host. When that process ends, the
# kernel removes every link, rule, mount and process made below.
if [ "${1-}" != --inside ] || [ $$ != 1 ]; then
	user=
	[ "$(id -u)" = 0 ] || user=--map-root-user
	exec unshare $user --net --mount --pid --kill-child --mount-proc scripts/demo.sh --inside
fi
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/lib
ip link set lo up

step() { printf '\n== %s\n' "$1"; }
run() { echo "\$ $*" && "$@"; }

step "Start a container: a network namespace with a web server on port 80, and a private one on 6379"
run ip netns add web
mkdir /run/www
echo "Hello from the container." >/run/www/index.html
run ip netns exec web busybox httpd -p 80 -h /run/www
run ip netns exec web busybox httpd -p 6379 -h /run/www

step "Describe the network"
run cat "$conflist"
mkdir /run/net.d
cp "$conflist" /run/net.d/

step "Attach the container, with host port 8080 mapped to its port 80"
export NETCONFPATH=/run/net.d CNI_PATH="$plugins:$PWD/build/cni"
export CAP_ARGS='{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}'
run cnitool add apps /run/netns/web
echo

step "Fetch a page through the mapped port"
fetch() { timeout 10 busybox wget -q -Y off -O - "$1"; }
run fetch http://127.0.0.1:8080/

step "Try both ports from a machine on the LAN that has a route to the container"
ip netns add lan
ip link add uplink0 up type veth peer name eth0 netns lan
ip address add 192.0.2.10/24 dev uplink0
ip -n lan address add 192.0.2.50/24 dev eth0
ip -n lan link set eth0 up
container=$(ip -n web -4 -brief address show eth0 | awk '{ sub("/.*", "", $3); print $3 }')
run ip -n lan route add "$container" via 192.0.2.10
fetch_from_lan() { ip netns exec lan timeout 3 busybox wget -q -Y off -O - "$1"; }
run fetch_from_lan http://192.0.2.10:8080/
if run fetch_from_lan "http://$container:6379/"; then
	echo "Port 6379 answers the LAN, although it is not mapped." >&2
	exit 1
fi
echo "Port 6379 is not mapped, so it stays closed to the LAN. The host can still use it:"
run fetch "http://$container:6379/"

step "Detach the container"
run cnitool del apps /run/netns/web
run ip -n web -brief link
if fetch http://127.0.0.1:8080/ 2>/dev/null; then
	echo "Port 8080 still answers." >&2
	exit 1
fi
echo "Port 8080 is closed again. This machine's own network was never touched."
