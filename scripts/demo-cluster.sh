#!/bin/sh
# Join two nodes on different LANs into one container network, and keep a database for one job
# with a single `nomad var put`. `make demo-cluster` builds and fetches what this needs.
set -eu
cd "$(dirname "$0")/.."
PATH=$PWD/bin:$PWD/build/cni:$(dirname "$NOMAD_BIN"):$PATH:/usr/sbin:/sbin

# Start again as process 1 of a throwaway router. When that process ends, the
# kernel removes every link, rule, mount and process made below.
if [ "${1-}" != --inside ] || [ $$ != 1 ]; then
	user=
	[ "$(id -u)" = 0 ] || user=--map-root-user
	# A NOMAD_ADDR or a proxy of the caller's would lead elsewhere.
	exec env -i PATH="$PATH" NOMAD_BIN="$NOMAD_BIN" unshare $user --net --mount --pid --kill-child --mount-proc scripts/demo-cluster.sh --inside
fi
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /run
mkdir -p /run/demo/net.d /run/demo/www
ip link set lo up
echo 1 >/proc/sys/net/ipv4/ip_forward
export HOME=/run/demo CHECKPOINT_DISABLE=1 NETCONFPATH=/run/demo/net.d CNI_PATH="$PWD/bin"

step() { printf '\n== %s\n' "$1"; }
run() { echo "\$ $*" && "$@"; }
# on NODE COMMAND... runs a command with that node's network and files.
on() { keeper=$(cat "/run/demo/$1.pid") && shift && nsenter --target "$keeper" --net --mount --uts "$@"; }
show() { node=$1 && shift && echo "$node\$ $*" && on "$node" "$@"; }
await() {
	for _ in $(seq 150); do
		! "$@" >/dev/null 2>&1 || return 0
		sleep 0.2
	done
	echo "Gave up waiting for: $*" >&2
	tail /run/demo/*.log >&2
	exit 1
}

# machine NAME LAN makes a node at LAN.1, behind the router at LAN.254.
machine() {
	# shellcheck disable=SC2016 # the inner shell expands it
	unshare --net --mount --uts sh -ec 'cd /run/demo
		mount -t tmpfs tmpfs /var/lib && mount -t tmpfs tmpfs /run && mount -t sysfs sysfs /sys
		mkdir /run/demo && mount --no-canonicalize --bind . /run/demo
		hostname "$0" && echo $$ >"/run/demo/$0.pid" && exec sleep 600' "$1" &
	await test -s "/run/demo/$1.pid"
	ip link add "$1" up type veth peer name eth0 netns "$(cat "/run/demo/$1.pid")"
	ip addr add "$2.254/24" dev "$1"
	on "$1" sh -ec "ip link set lo up; ip link set eth0 up; ip addr add $2.1/24 dev eth0; ip route add default via $2.254"
}

step "Start two nodes with a router between them, and a Nomad server on the router"
machine east 192.0.2
machine west 198.51.100
cat >/run/demo/server.hcl <<-END
	data_dir             = "/run/demo/nomad"
	disable_update_check = true
	advertise {
	  http = "192.0.2.254"
	  rpc  = "192.0.2.254"
	  serf = "192.0.2.254"
	}
	server {
	  enabled          = true
	  bootstrap_expect = 1
	}
	consul {
	  auto_advertise   = false
	  server_auto_join = false
	  client_auto_join = false
	}
END
"$NOMAD_BIN" agent -config /run/demo/server.hcl >/run/demo/nomad.log 2>&1 &
echo '{"version": 1}' >/run/demo/open.json
await "$NOMAD_BIN" var put -force network/policy policy=@/run/demo/open.json

step "Give both the same conflist, and start their agents"
cat >/run/demo/net.d/mesh.conflist <<-END
	{"cniVersion": "1.0.0", "name": "mesh",
	 "plugins": [{"type": "nomad-bridge-cni", "builtin": true, "backend": "nftables",
	              "policyFile": "/var/lib/policy.json",
	              "cluster": {"ranges": [{"subnet": "10.64.0.0/12", "nodePrefix": 24}],
	                          "policyVariable": "network/policy",
	                          "nomad": {"address": "http://192.0.2.254:4646"}}}]}
END
run cat /run/demo/net.d/mesh.conflist
for node in east west; do
	on $node nomad-bridge-agent run >/run/demo/$node.log 2>&1 &
	await on $node test -e /run/nomad-bridge-cni/networks/mesh.json
done
await on east sh -c 'ip route | grep via.*nbv-mesh'
show east nomad-bridge-agent nodes

step "Start a database on one node, and two jobs on the other"
# start NODE JOB attaches a container as Nomad would.
start() {
	on "$1" ip netns add "$2"
	on "$1" env CNI_ARGS="IgnoreUnknown=true;NOMAD_NAMESPACE=prod;NOMAD_JOB_ID=$2;NOMAD_GROUP_NAME=main" cnitool add mesh "/run/netns/$2" >/dev/null
	echo "prod/$2 runs on $1 at $(address "$1" "$2")"
}
address() { on "$1" ip -n "$2" -4 -brief addr show eth0 | awk '{sub("/.*", "", $3); print $3}'; }
start east db
start west api
start west blog
mkdir /run/demo/www/cgi-bin
# shellcheck disable=SC2016 # the server expands it
printf '#!/bin/sh\necho\necho "The database sees $REMOTE_ADDR."\n' >/run/demo/www/cgi-bin/who
chmod +x /run/demo/www/cgi-bin/who
on east ip netns exec db busybox httpd -p 0.0.0.0:5432 -h /run/demo/www
db=$(address east db)
fetch() { on west ip netns exec "$1" timeout 2 busybox wget -q -Y off -O - "http://$db:5432/cgi-bin/who"; }
for job in api blog; do
	printf '%s asks: ' $job && fetch $job
done

step "Keep the database for one job, on every node at once"
run cat policy/database.json
run "$(basename "$NOMAD_BIN")" var put -force -out none network/policy policy=@policy/database.json
refused() { ! fetch "$1"; }
await refused blog
await fetch api
printf 'api asks: ' && fetch api
echo "blog asks, and gets no answer."
show east nomad-bridge-cni policy drops
echo "This machine's own network was never touched."
