#!/bin/bash
# Install what `make dist` built, and what `make install` builds in a fresh clone,
# each into a throwaway copy of this machine's root, and attach a container there.
set -euo pipefail
cd -P "$(dirname "$0")/.."
name=nomad-bridge-cni
agent=nomad-bridge-agent.service
example=/usr/share/$name/examples/bridge.conflist
units=(packaging/systemd/*)
units=("${units[@]##*/}")
programs=(cmd/*/)
programs=("${programs[@]#cmd/}")
programs=("${programs[@]%/}")

fail() {
	echo "packaging: $*" >&2
	exit 1
}

# attach CONFLIST runs an ADD, a request and a DEL with the installed plugin.
attach() {
	local program output
	for program in "${programs[@]}"; do
		[[ -x /opt/cni/bin/$program ]] || fail "$program is not in /opt/cni/bin"
		! ldd "/opt/cni/bin/$program" &>/dev/null || fail "$program is not static"
	done
	output=$(DEMO_PLUGIN_DIR=/opt/cni/bin DEMO_CONFLIST=$1 scripts/demo.sh 2>&1) || fail "$output"
}

check_package() {
	local program unit command complaints
	attach $example
	for program in "${programs[@]}"; do
		[[ $(command -v "$program") -ef /opt/cni/bin/$program ]] || fail "$program is not on PATH"
	done
	[[ ! -e /opt/cni/config && ! -e /etc/cni/net.d ]] || fail "installing made a conflist directory"
	[[ -z $(find /etc/systemd -name "nomad-bridge-*") ]] || fail "installing enabled a unit"
	bash -ec ". /usr/share/bash-completion/completions/$name; complete -p $name" >/dev/null || fail "no bash completion"

	# It exits 0 after most complaints, and reports on other units too.
	complaints=$(systemd-analyze verify "${units[@]/#//usr/lib/systemd/system/}" 2>&1) || fail "$complaints"
	! grep nomad-bridge- <<<"$complaints" || fail "systemd-analyze objects to a unit"

	install -D -t /opt/cni/config $example
	ip link set lo up
	for unit in "${units[@]}"; do
		[[ $unit != "$agent" ]] || continue
		sed -n 's/^Exec[A-Za-z]*=//p' "/usr/lib/systemd/system/$unit" | while read -r command; do
			CNI_PATH=/opt/cni/bin:$PWD/build/cni sh -c "$command" >/dev/null || fail "$unit: $command failed"
		done
	done
	ip link show nomad-cni0 >/dev/null || fail "the init unit made no bridge"
	check_agent
	systemctl --quiet enable $name-init.service $name-repair.timer $agent
}

check_agent() {
	local try pid
	[[ -f /usr/share/$name/monitoring/alerts.yml && -f /usr/share/$name/monitoring/dashboard.json ]] || fail "no alert rules or dashboard"
	AGENT_OPTIONS='--listen 127.0.0.1:9646' sh -c "exec $(sed -n 's/^ExecStart=//p' /usr/lib/systemd/system/$agent)" 2>/run/agent.log &
	pid=$!
	for try in {1..100}; do
		! busybox wget -qO /dev/null http://127.0.0.1:9646/healthz 2>/dev/null || break
		((try < 100)) || fail "$agent is not healthy: $(</run/agent.log)"
		sleep 0.2
	done
	kill $pid
	wait $pid || fail "$agent does not stop cleanly: $(</run/agent.log)"
}

check_enabled() { [[ -L /etc/systemd/system/nomad.service.wants/$name-init.service ]] || fail "$1"; }

check_removed() {
	local left
	left=$(find /opt/cni /usr/bin /usr/lib/systemd /usr/share/$name /etc/systemd /etc/default -path "*nomad-bridge*" 2>/dev/null || true)
	[[ -z $left ]] || fail "removal left $left"
}

check_deb() {
	local file=(dist/*_"$(dpkg --print-architecture)".deb)
	dpkg --install "${file[@]}" >/dev/null
	check_package
	dpkg --install "${file[@]}" >/dev/null
	check_enabled "an upgrade disabled the init unit"
	dpkg --purge $name >/dev/null
	check_removed
}

check_rpm() {
	local file=(dist/*."$(uname -m)".rpm)
	# On Debian, rpm does not know that /bin/sh is there.
	local rpm=(rpm --dbpath /run/rpm --force-debian --nodeps)
	"${rpm[@]}" --install "${file[@]}"
	check_package
	"${rpm[@]}" --erase $name
	check_removed
}

check_archive() {
	(cd dist && sha256sum --quiet --check SHA256SUMS)
	local arch machine
	mkdir -p /srv
	# The machine field of an ELF header.
	for arch in amd64:62 arm64:183; do
		tar -C /srv -xzf dist/"$name"_*_linux_"${arch%:*}".tar.gz
		machine=$(od -An -j18 -N1 -tu1 /srv/*_linux_"${arch%:*}"/bin/$name)
		((machine == ${arch#*:})) || fail "the ${arch%:*} archive is for another machine"
	done
	local top=(/srv/*_linux_"$(dpkg --print-architecture)")
	[[ -f ${top[0]}/docs/README.md && -f ${top[0]}/docs/guides/one-node.md ]] || fail "the archive lacks the manual"
	install_archive "${top[0]}"
	check_archive_upgrade "${top[0]}"
	attach "${top[0]}/examples/bridge.conflist"
	check_tool_archives
}

check_tool_archives() {
	local system magic
	mkdir /srv/tool
	# The first bytes of an ELF, a Mach-O and a PE file.
	for system in linux_{amd64,arm64}:7f45 darwin_{amd64,arm64}:cffa windows_amd64:4d5a; do
		tar -C /srv/tool -xzf dist/nomad-bridge_*_"${system%:*}".tar.gz
		magic=$(od -An -N2 -tx1 /srv/tool/*_"${system%:*}"/nomad-bridge* | tr -d ' ')
		[[ $magic == "${system#*:}" ]] || fail "the tool for ${system%:*} is for another system"
	done
	local own=(/srv/tool/*_linux_"$(dpkg --print-architecture)"/nomad-bridge)
	install -m 644 policy/tenants.json /srv/tool/
	chroot --userspec nobody / "${own[0]}" policy check --offline /srv/tool/tenants.json >/dev/null || fail "the tool does not run without root"
}

# install_archive DIR runs the command of docs/install.md in an unpacked archive.
install_archive() { (cd "$1" && ./install.sh /opt/cni/bin bin/* >/dev/null); }

# check_archive_upgrade DIR installs the archive again and again, and calls the plugin
# all the while. No call may find it missing, half written or open for writing.
check_archive_upgrade() {
	local installer output calls=0
	for _ in {1..20}; do install_archive "$1"; done &
	installer=$!
	while kill -0 $installer 2>/dev/null; do
		output=$(CNI_COMMAND=VERSION /opt/cni/bin/$name </dev/null 2>&1) || fail "a call failed during an upgrade: $output"
		((++calls < 100000)) || fail "install.sh does not end"
	done
	wait $installer || fail "install.sh failed over an installed release"
	((calls > 0)) || fail "no call was made during an upgrade"
	[[ -z $(find /opt/cni/bin -name '.*') ]] || fail "install.sh left a temporary file"
}

check_clone() {
	cp -r build/clone/root/opt /
	attach build/clone/source/conflist/bridge.conflist
}

# As process 1 of new namespaces, run one check where every write goes to RAM.
if [[ $$ == 1 && ${1-} == --overlay ]]; then
	mount -t tmpfs tmpfs /run
	mkdir /run/{upper,work,root}
	mount -t overlay -o lowerdir=/,upperdir=/run/upper,workdir=/run/work overlay /run/root
	mkdir -p "/run/root$PWD"
	mount --bind -o ro "$PWD" "/run/root$PWD"
	mount --rbind /dev /run/root/dev
	mount -t proc proc /run/root/proc
	mount -t sysfs sysfs /run/root/sys
	mount -t tmpfs tmpfs /run/root/run
	# What this machine has installed must not pass for the package's work.
	chroot /run/root rm -rf /{opt,etc,var/lib}/cni
	exec chroot /run/root env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$PWD/packaging/check.sh" --check "$2"
elif [[ $$ == 1 && ${1-} == --check ]]; then
	"check_$2"
	exit
fi

rm -rf build/clone
git -c advice.detachedHead=false clone --quiet "file://$PWD" build/clone/source
make --silent -C build/clone/source install DESTDIR="$PWD/build/clone/root" >/dev/null

# A user namespace may not overlay the root.
sudo=()
((EUID == 0)) || sudo=(sudo)
for check in deb rpm archive clone; do
	"${sudo[@]}" unshare --net --mount --pid --kill-child packaging/check.sh --overlay $check
	echo "ok  	packaging: $check"
done
rm -rf build/clone
