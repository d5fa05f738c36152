#!/bin/bash
# In the VM: install the .deb under a live systemd, boot that again beside the real
# nftables and Docker units, and check the order and effect of ours.
set -euo pipefail
cd -P "$(dirname "$0")/.."
name=nomad-bridge-cni
init=$name-init.service timer=$name-repair.timer agent=nomad-bridge-agent.service
units=/etc/systemd/system

if [[ ${1-} != --in-guest ]]; then
	exec scripts/vm/boot.sh packaging/check-systemd.sh --in-guest
fi
# What follows rewrites the root, which only the guest keeps in RAM.
[[ -x /run/busybox && -e /run/job ]] || exit 2

fail() {
	echo "systemd: $*" >&2
	live journalctl --no-pager --lines 60 >&2
	exit 1
}
passed() { echo "ok  	systemd: $* ($SECONDS s)"; }
live() { nsenter --target "$systemd" --all --wd="$PWD" "$@"; }
await() {
	local deadline=$((SECONDS + 240))
	until "$@" &>/dev/null; do
		((SECONDS < deadline)) || fail "timed out: $*"
		sleep 1
	done
}

# boot starts systemd as process 1 of new namespaces, with an empty /run.
boot() {
	local cgroup
	cgroup=$(mktemp -d /sys/fs/cgroup/boot.XXXXXX)
	(
		echo $BASHPID >"$cgroup/cgroup.procs"
		exec unshare --net --mount --pid --uts --ipc --cgroup --kill-child --mount-proc sh -ec '
			umount -R /sys; mount -t sysfs sysfs /sys; mount -t cgroup2 cgroup2 /sys/fs/cgroup; mount -t tmpfs tmpfs /run
			exec env -i container=check /lib/systemd/systemd --unit=multi-user.target' &>/dev/null
	) &
	machine=$!
	await pgrep --parent $machine --exact systemd
	systemd=$(pgrep --parent $machine)
	await live systemctl is-active multi-user.target
}
power_off() {
	kill -KILL "$systemd"
	wait $machine || true
}

property() { live systemctl show --value --property "$2" "$1"; }
differs() { [[ $(property "$1" "$2") != "$3" ]]; }
in_order() {
	local ready started
	ready=$(property "$1" ActiveEnterTimestampMonotonic) started=$(property "$2" InactiveExitTimestampMonotonic)
	((0 < ready && ready <= started)) || fail "$2 started at $started, and $1 was up at $ready"
}
answers() { [[ $(live busybox timeout 5 busybox wget -qO- http://127.0.0.1:8080/) == web ]]; }
collected() { ! live $name list | grep dead; }

# Of the machine's own units, only the journal starts.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
rm -rf $units /lib/systemd/system/*.wants /lib/systemd/system-generators /{opt,etc,var/lib}/cni /etc/docker /etc/fstab
mkdir -p $units/sysinit.target.wants /opt/cni/bin /etc/docker /srv/web
ln -s /lib/systemd/system/systemd-journald.service $units/sysinit.target.wants/
printf '[Manager]\nDefaultTimeoutStartSec=4min\n' >/etc/systemd/system.conf # the processor may be emulated
echo web >/srv/web/index.html
ln -s "$PWD"/build/cni/* /opt/cni/bin/
ln -sf "$PWD"/build/hosts/usr/bin/{containerd*,runc,docker*} "$PWD"/build/hosts/usr/sbin/{docker*,runc} /usr/bin/
ln -sf "$PWD"/build/hosts/usr/sbin/dockerd /usr/sbin/
find build/hosts \( -name 'docker.s*' -o -name containerd.service \) -path '*/systemd/*' -exec cp {} $units \;
echo '{"storage-driver": "vfs"}' >/etc/docker/daemon.json
getent group docker >/dev/null || echo docker:x:499: >>/etc/group
# In Nomad's place, a unit that needs the bridge and then attaches a container.
cat >$units/nomad.service <<-'END'
	[Service]
	Environment=CNI_PATH=/opt/cni/bin NETCONFPATH=/opt/cni/config
	Environment='CAP_ARGS={"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}'
	ExecStartPre=ip link show nomad-cni0
	ExecStartPre=sh -c 'test -e /run/netns/web || { ip netns add web && /opt/cni/bin/cnitool add apps /run/netns/web; }'
	ExecStart=ip netns exec web busybox httpd -f -p 80 -h /srv/web
	[Install]
	WantedBy=multi-user.target
END

boot
live dpkg --install dist/*_amd64.deb >/dev/null
[[ $(property $init LoadState) == loaded && $(property $init ActiveState) == inactive ]] || fail "installing did not leave $init loaded and inactive"
[[ $(live ip -o link | grep -c nomad) == 0 ]] || fail "installing changed the host's links"
install -D -m 644 /usr/share/$name/examples/bridge.conflist /opt/cni/config/apps.conflist
live systemctl --quiet enable $init $timer nftables.service docker.service nomad.service
passed "the package installs, and starts nothing"

power_off
boot
in_order nftables.service $init
in_order docker.service $init
in_order $init nomad.service
[[ $(live iptables -S FORWARD) == *'-P FORWARD DROP'* ]] || fail "Docker did not get to set its DROP policy"
await answers
passed "at boot, init runs after the firewall and Docker, and before Nomad"

live systemctl is-active --quiet $timer || fail "the timer does not run"
live sh -ec 'ip netns add dead; CNI_PATH=/opt/cni/bin NETCONFPATH=/opt/cni/config /opt/cni/bin/cnitool add apps /run/netns/dead; ip netns delete dead' >/dev/null
await live sh -c "$name list | grep dead"
live systemctl reload nftables.service
! answers 2>/dev/null || fail "the port answers after the firewall's reload, so there is nothing to repair"
mkdir $units/$timer.d
printf '[Timer]\nOnActiveSec=1s\nAccuracySec=1s\n' >$units/$timer.d/soon.conf
live systemctl daemon-reload
live systemctl restart $timer
await answers
await collected
passed "the timer repairs a flush and collects a dead container"

mkdir $units/$agent.d
printf '[Service]\nWatchdogSec=10s\nWatchdogSignal=KILL\n' >$units/$agent.d/soon.conf
live systemctl daemon-reload
live systemctl --quiet enable --now $agent
! live systemctl is-active --quiet $timer || fail "the timer runs beside the agent"
live systemctl reload nftables.service $agent
await answers
status=0
live nomad-bridge-agent run 2>/dev/null || status=$?
((status == 3)) || fail "a second agent exited with $status"
fed=$(property $agent WatchdogTimestampMonotonic)
await differs $agent WatchdogTimestampMonotonic "$fed"
restarts=$(property $agent NRestarts)
live systemctl kill --signal STOP $agent
await differs $agent NRestarts "$restarts"
await live systemctl is-active $agent
passed "the agent replaces the timer, mends a flush, and is restarted by its watchdog"

# A container asks ten times a second, and never repeats a query.
cat >/opt/cni/config/named.conflist <<-'END'
	{"cniVersion": "1.0.0", "name": "named", "plugins": [{"type": "nomad-bridge-cni", "builtin": true,
	"bridge": "named0", "subnets": ["10.53.0.0/24"], "services": {"upstreams": ["127.0.0.1:5353"]}}]}
END
cat >$units/upstream.service <<-'END'
	[Service]
	Type=forking
	ExecStart=dnsmasq --conf-file=/dev/null --no-resolv --no-hosts --user=root --port=5353 --address=/example.com/192.0.2.1
END
live $name init >/dev/null
live systemctl start upstream.service
live sh -ec 'ip netns add named; CNI_PATH=/opt/cni/bin NETCONFPATH=/opt/cni/config /opt/cni/bin/cnitool add named /run/netns/named' >/dev/null
[[ $(property $agent NFileDescriptorStore) == 2 ]] || fail "systemd does not hold the resolver's two sockets"
printf 'host-%d.example.com A\n' {1..20} >/srv/queries
live ip netns exec named sh -c 'until [ -e /srv/enough ]; do dnsperf -s 10.53.0.1 -d /srv/queries -n 1 -Q 10 -t 60 || exit; done' >/srv/answers &
asking=$!
await grep NOERROR /srv/answers
live systemctl restart $agent
pid=$(property $agent MainPID)
live dpkg --install dist/*_amd64.deb >/dev/null
await differs $agent MainPID "$pid"
await live systemctl is-active $agent
touch /srv/enough
wait $asking || fail "dnsperf failed: $(</srv/answers)"
[[ $(grep -c 'NOERROR 20 ' /srv/answers) == "$(grep -c 'Queries sent' /srv/answers)" ]] || fail "queries were lost: $(</srv/answers)"
passed "a restart and an upgrade of the agent lose no DNS query"

echo '{' >/opt/cni/config/broken.conflist
live systemctl stop $init nomad.service
live systemctl start nomad.service
[[ $(property $init ActiveState) == failed ]] || fail "$init hid a broken conflist"
await answers
passed "Nomad starts although init fails, and stopping init keeps the records"

live dpkg --purge $name &>/dev/null || fail "cannot remove the package"
! live systemctl is-active --quiet $timer $agent || fail "a unit outlived the package"
[[ -z $(find $units -type l -name "nomad-bridge-*") ]] || fail "removal left a unit enabled"
answers || fail "removal cut off a running container"
passed "removal stops and disables the units"
power_off
