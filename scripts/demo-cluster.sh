#!/bin/sh
# Join two nodes on different LANs into one container network, keep a database for one job with a single
# push, and update a service that is asked by name. `make demo-cluster` builds and fetches what this needs.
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
# With the machine's cgroups out of sight, Nomad's clients make none that would outlast this.
umount --lazy /sys 2>/dev/null || true
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /run
mkdir -p /run/demo/net.d /run/demo/www
ip link set lo up
echo 1 >/proc/sys/net/ipv4/ip_forward
export NOMAD_ADDR=http://192.0.2.254:4646 HOME=/run/demo CHECKPOINT_DISABLE=1 NETCONFPATH=/run/demo/net.d CNI_PATH="$PWD/bin"

step() { printf '\n== %s\n' "$1"; }
run() { echo "\$ $*" && "$@"; }
# on NODE COMMAND... runs a command with that node's network and files.
on() { keeper=$(cat "/run/demo/$1.pid") && shift && nsenter --target "$keeper" --net --mount --uts "$@"; }
show() { node=$1 && shift && echo "$node\$ $*" && on "$node" "$@"; }
await() {
	for _ in $(seq 450); do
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

step "Start two Nomad clients with a router between them, and a server on the router"
machine east 192.0.2
machine west 198.51.100
cat >/run/demo/offline.hcl <<-END
	disable_update_check = true
	consul {
	  auto_advertise   = false
	  server_auto_join = false
	  client_auto_join = false
	}
END
cat >/run/demo/server.hcl <<-END
	data_dir = "/run/demo/nomad"
	advertise {
	  http = "192.0.2.254"
	  rpc  = "192.0.2.254"
	  serf = "192.0.2.254"
	}
	server {
	  enabled          = true
	  bootstrap_expect = 1
	  heartbeat_grace  = "10m"
	}
END
cat >/run/demo/client.hcl <<-END
	data_dir = "/var/lib/nomad"
	client {
	  enabled           = true
	  servers           = ["192.0.2.254"]
	  cpu_total_compute = 1000
	  options = {
	    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,vault,consul"
	    "driver.allowlist"     = "raw_exec"
	  }
	}
	plugin "raw_exec" {
	  config { enabled = true }
	}
END
"$NOMAD_BIN" agent -config /run/demo/offline.hcl -config /run/demo/server.hcl >/run/demo/nomad.log 2>&1 &
echo '{"version": 1}' >/run/demo/open.json
await "$NOMAD_BIN" var put -force network/policy policy=@/run/demo/open.json
for node in east west; do
	on $node "$NOMAD_BIN" agent -config /run/demo/offline.hcl -config /run/demo/client.hcl >/run/demo/$node-nomad.log 2>&1 &
done

step "Give both the same conflist, and start their agents"
cat >/run/demo/net.d/mesh.conflist <<-END
	{"cniVersion": "1.0.0", "name": "mesh",
	 "plugins": [{"type": "nomad-bridge-cni", "builtin": true, "backend": "nftables",
	              "policyFile": "/var/lib/policy.json",
	              "services": {"upstreams": ["192.0.2.254"]},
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
	on "$1" env CNI_ARGS="IgnoreUnknown=true;NOMAD_NAMESPACE=prod;NOMAD_JOB_ID=$2;NOMAD_GROUP_NAME=main" cnitool add mesh "/run/netns/$2" >"/run/demo/$2.result"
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
run nomad-bridge policy push --yes --wait 30s policy/database.json
if fetch blog 2>/dev/null; then
	echo "blog still reaches the database." >&2
	exit 1
fi
printf 'api asks: ' && fetch api
echo "blog asks, and gets no answer."
run nomad-bridge policy drops --wait 30s

step "Run a service on both nodes, and ask for it by name"
cat >/run/demo/web.nomad.hcl <<-'END'
	variable "version" {}
	job "web" {
	  namespace = "prod"
	  update { min_healthy_time = "1s" }
	  group "web" {
	    count          = 2
	    shutdown_delay = "2s"
	    constraint { distinct_hosts = true }
	    network {
	      port "http" {}
	    }
	    service {
	      provider = "nomad"
	      name     = "web"
	      port     = "http"
	      check {
	        type     = "tcp"
	        interval = "1s"
	        timeout  = "1s"
	      }
	    }
	    task "web" {
	      driver = "raw_exec"
	      config {
	        # It takes a second to start, as real programs do.
	        command = "sh"
	        args    = ["-c", "sleep 1; exec busybox httpd -f -p $NOMAD_PORT_http -h local"]
	      }
	      template {
	        destination = "local/index.html"
	        data        = "version ${var.version} on {{ env \"node.unique.name\" }}\n"
	      }
	    }
	  }
	}
END
# deploy VERSION returns once both instances of that version are healthy.
deploy() {
	run "$(basename "$NOMAD_BIN")" job run -detach -var "version=$1" /run/demo/web.nomad.hcl | sed -n 1p
	await deployed $(($1 - 1))
}
deployed() { "$NOMAD_BIN" job deployments -namespace prod -latest -t '{{.JobVersion}} {{.Status}}' web | grep -x "$1 successful"; }
# in_blog SCRIPT runs it in that container, with the resolv.conf that Nomad would make of ADD's result.
jq -r '.dns | "nameserver \(.nameservers[0])", "search \(.search[0])"' /run/demo/blog.result >/run/demo/resolv.conf
in_blog() { on west ip netns exec blog busybox sh -c "mount -t tmpfs tmpfs /etc && cp /run/demo/resolv.conf /etc && $1"; }
ask='timeout 5 busybox wget -q -Y off -O - http://web || echo FAILED'
"$NOMAD_BIN" namespace apply prod >/dev/null
deploy 1
show west nomad-bridge-cni services web
printf 'blog asks http://web: ' && in_blog "$ask"

step "Replace both instances while blog keeps asking"
in_blog "for _ in \$(seq 2000); do $ask; sleep 0.05; [ ! -e /run/demo/done ] || break; done" >/run/demo/answers &
asking=$!
deploy 2
touch /run/demo/done
wait $asking
sort /run/demo/answers | uniq -c
if grep -q FAILED /run/demo/answers || ! grep -q 'version 2' /run/demo/answers; then
	echo "The update has failed requests, or has not been seen." >&2
	exit 1
fi
echo "None of the $(wc -l </run/demo/answers) requests failed."
echo "This machine's own network was never touched."
