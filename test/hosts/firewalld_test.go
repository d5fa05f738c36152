package hosts

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const (
	busSocket = "/run/dbus/system_bus_socket"
	dualStack = `"subnets": ["172.26.80.0/20", "fd00:80::/64"]`
)

// firewalld is the daemon with its shipped settings, on a system bus of the sandbox's own.
type firewalld struct {
	*host
	daemon *exec.Cmd
}

// startFirewalld puts the uplink in a zone, and has the host serve on lab.Port, which no
// zone but trusted admits. The LAN gets routes to the containers.
//
// This release of firewalld flushes iptables as it reloads. On the nftables backend that
// takes only our accepts, which nothing needs under a policy of ACCEPT.
func (h *host) startFirewalld(uplinkZone string) *firewalld {
	h.T.Helper()
	h.Write("/run/dbus/system.conf", `<busconfig><type>system</type><auth>EXTERNAL</auth><listen>unix:path=`+busSocket+`</listen>
		<policy context="default"><allow user="root"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
		</busconfig>`, 0o644)
	h.Start(h.Command("dbus-daemon", "--nofork", "--config-file=/run/dbus/system.conf"))
	h.awaitSuccess("test", "-S", busSocket)
	h.run("firewall-offline-cmd", "--zone="+uplinkZone, "--add-interface="+lab.Uplink)
	f := &firewalld{host: h}
	f.start()
	h.Serve(lab.Port)
	h.LAN.Sh("ip route add 172.26.0.0/16 via " + lab.HostV4 + "; ip route add fd00:80::/64 via " + lab.HostV6)
	return f
}

func (f *firewalld) start() {
	f.T.Helper()
	f.daemon = f.Command("firewalld", "--nofork", "--nopid")
	f.Start(f.daemon)
	f.awaitSuccess("firewall-cmd", "--state")
}

func (f *firewalld) stop() {
	f.T.Helper()
	f.Must(f.daemon.Process.Signal(syscall.SIGTERM))
	_ = f.daemon.Wait() // the sandbox's reaper may have been first
}

func (f *firewalld) cmd(args string) string {
	f.T.Helper()
	return f.run(append([]string{"firewall-cmd"}, strings.Fields(args)...)...)
}

// reload also puts back the rules that the iptables backend loses.
func (f *firewalld) reload() {
	f.T.Helper()
	f.cmd("--reload")
	if f.Firewall != lab.NFTables {
		if out := f.operate("repair"); strings.Contains(out, "firewalld") {
			f.T.Errorf("a reload has cost a binding:\n%s", out)
		}
	}
}

// configuration returns both configurations' zones and the permanent policies.
func (f *firewalld) configuration() string {
	f.T.Helper()
	return f.cmd("--list-all-zones") + f.cmd("--permanent --list-all-zones") + f.cmd("--permanent --get-policies")
}

// withoutBus runs calls while the bus cannot be reached, and fails if they try to.
func (f *firewalld) withoutBus(calls func()) {
	f.T.Helper()
	f.Must(os.Rename(busSocket, busSocket+".away"))
	calls()
	if status, _ := os.ReadFile(lab.StateDir + "/firewalld.json"); strings.Contains(string(status), "retryAt") {
		f.T.Error("a call has tried to reach firewalld")
	}
	f.Must(os.Rename(busSocket+".away", busSocket))
}

func connectsOut(containers ...*lab.Container) {
	for _, c := range containers {
		c.Reaches(lab.FarV4, lab.Port, "far")
	}
}

func TestFirewalldReloadCostsNothing(t *testing.T) {
	both(t, func(h *host) {
		f := h.startFirewalld("external")
		untouched := f.configuration()
		for _, plugin := range []string{"bridge", "host-local", "firewall", "portmap"} {
			h.Shadow(plugin, `fail "a stock plugin was called"`)
		}
		n := h.Network("apps", dualStack, `"builtin": true`)
		// The first calls come at once, and no init before them.
		burst := []*lab.Container{h.Container("web", 8080), h.Container("b"), h.Container("c")}
		var wg sync.WaitGroup
		for _, c := range burst {
			wg.Go(func() {
				if err := n.TryAdd(c); err != nil {
					h.T.Error(err)
				}
			})
		}
		wg.Wait()
		web := burst[0]
		works := func() {
			h.T.Helper()
			connectsOut(burst...)
			web.Reaches(lab.FarV6, lab.Port, "far")
			web.Reaches(lab.HostV4, lab.Port, "host")
			h.LAN.Reaches(lab.HostV4, 8080, "web")
			h.LAN.Misses(web.IP(), lab.Port)
			h.LAN.Misses(lab.HostV4, lab.Port)
		}
		works()
		f.withoutBus(func() {
			n.Del(n.Add(h.Container("fast", 8081)))
			h.Sh("nft add table inet other") // so that everything is compared
			n.Del(n.Add(h.Container("slow", 8081)))
		})
		f.reload()
		works()
		h.operate("repair")
		h.healthy()

		bridge := f.cmd("--zone=trusted --list-interfaces")
		for _, mend := range []func(){func() { n.Check(web) }, func() { contains(h, h.operate("repair"), "Mended") }} {
			f.cmd("--zone=trusted --remove-interface=" + bridge)
			f.cmd("--permanent --zone=trusted --remove-interface=" + bridge)
			web.Misses(lab.FarV4, lab.Port)
			contains(h, strings.Join(h.finds("firewalld-wrong").Details, "\n"), bridge, "runtime", "permanent")
			contains(h, h.operate("list", "--prometheus"), `drift{kind="firewalld"} 2`)
			mend()
			connectsOut(web)
			equal(h, "repair", h.operate("repair", "--dry-run"), "Nothing to mend.")
		}

		// What is permanent is known as ours after a reboot, and needs firewalld to go.
		n.Del(burst...)
		h.Sh("ip link del " + bridge + "; rm -r " + lab.StateDir)
		f.stop()
		if _, err := h.try(lab.Binary(), "reset"); err == nil || !strings.Contains(err.Error(), "until it runs") {
			h.T.Errorf("reset without firewalld: %v", err)
		}
		f.start()
		contains(h, h.operate("reset", "--dry-run"), bridge+" is no longer needed in zone trusted")
		equal(h, "after a dry run", f.cmd("--zone=trusted --list-interfaces"), bridge)
		h.operate("reset")
		equal(h, "firewalld's configuration", f.configuration(), untouched)
		h.Sh("test ! -e /var/lib/nomad-bridge-cni/firewalld.json")
	})
}

func TestFirewalldAdmitsAnExplicitlyOpenNetwork(t *testing.T) {
	// firewalld flushes only the nft variant's rules.
	on(t, []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy, lab.NFTables}, func(h *host) {
		h.run("firewall-offline-cmd", "--new-ipset=banned", "--type=hash:ip")
		f := h.startFirewalld("external")
		closed := h.Network("closed", `"subnets": ["172.26.96.0/24"]`, `"bridge": "closed0"`).Add(h.Container("closed", 8081))
		// The one reload must cost nobody what they have set at run time.
		f.cmd("--zone=external --add-port=7001/tcp")
		f.cmd("--zone=external --add-service=dns")
		f.cmd("--zone=external --remove-service=ssh")
		f.cmd("--zone=external --remove-masquerade")
		f.cmd("--zone=external --add-forward-port=port=7002:proto=tcp:toport=7001")
		f.cmd("--zone=drop --add-source=203.0.113.0/24")
		f.cmd("--permanent --zone=work --add-interface=moved0")
		f.cmd("--zone=home --add-interface=moved0")
		f.cmd("--ipset=banned --add-entry=203.0.113.9")
		f.cmd("--direct --add-chain ipv4 filter bans")
		f.cmd("--direct --add-rule ipv4 filter bans 0 -s 203.0.113.10 -j DROP")
		f.cmd("--direct --add-passthrough ipv4 -A bans -s 203.0.113.11 -j DROP")
		h.Sh("iptables -N theirs; iptables -A theirs -j DROP; iptables -A CNI-ADMIN -d 203.0.113.1 -j DROP")
		theirs := func() string {
			return f.cmd("--info-zone=external") + f.cmd("--info-zone=drop") + f.cmd("--info-zone=home") + f.cmd("--ipset=banned --get-entries") +
				f.cmd("--direct --get-all-rules") + h.Sh("iptables -S theirs; iptables -S CNI-ADMIN; iptables-nft -S bans")
		}
		before := theirs()

		n := h.Network("apps", dualStack, `"ingress": "open"`)
		web := n.Add(h.Container("web", 8080))
		equal(h, "other programs' settings", theirs(), before)
		equal(h, "a chain left by the reload", strings.Contains(h.Rules(), "NOMAD-CNI-RELOAD"), false)
		open := func() {
			h.T.Helper()
			h.LAN.Reaches(web.IP(), lab.Port, "web")
			h.LAN.Reaches(web.IP6(), lab.Port, "web")
			h.LAN.Misses(closed.IP(), lab.Port)
			h.LAN.Reaches(lab.HostV4, 8081, "closed")
			connectsOut(web, closed)
		}
		open()
		h.healthy()
		f.withoutBus(func() { n.Del(n.Add(h.Container("next"))) })
		h.Sh("iptables -F CNI-ADMIN")
		h.operate("repair")
		f.reload()
		open()

		h.run("firewall-cmd", "--policy=nomad-cni-open", `--remove-rich-rule=rule family="ipv4" destination address="172.26.80.0/20" accept`)
		contains(h, h.operate("repair"), "policy nomad-cni-open", "runtime")
		open()

		// Without the key firewalld decides again. No edit takes another reload.
		table := func() string { return h.Sh("nft -a list table inet firewalld | head -1") }
		loaded := table()
		h.Network("apps", dualStack)
		h.operate("init")
		h.LAN.Misses(web.IP(), lab.Port)
		equal(h, "permanent rules", f.cmd("--permanent --policy=nomad-cni-open --list-rich-rules"), "")
		h.Network("apps", dualStack, `"ingress": "open"`)
		h.operate("init")
		open()

		n.Del(web)
		closed.Die()
		h.await(func() error { _, err := h.try(lab.Binary(), "reset"); return err })
		equal(h, "policies", f.cmd("--permanent --get-policies"), "allow-host-ipv6")
		equal(h, "runtime rules", f.cmd("--policy=nomad-cni-open --list-rich-rules"), "")
		equal(h, "firewalld's table", table(), loaded)
	})
}

func TestFirewalldTrustsOnlyContainers(t *testing.T) {
	on(t, []lab.Firewall{lab.NFTables}, func(h *host) {
		f := h.startFirewalld("public")
		network := func(name string, entries ...string) *lab.Network {
			return h.Network(name, `"delegates": [`+strings.Join(entries, ", ")+`]`)
		}
		gateway := func(keys string, subnet int) string {
			return fmt.Sprintf(`{%s, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "172.26.%d.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`, keys, subnet)
		}
		bridge := func(name string, subnet int) string {
			return gateway(`"type": "bridge", "isGateway": true, "bridge": "`+name+`"`, subnet)
		}
		const firewall = `{"type": "firewall"}`

		f.cmd("--permanent --zone=work --add-interface=placed0")
		f.cmd("--zone=work --add-interface=placed0")
		f.cmd("--permanent --zone=trusted --add-interface=same0")
		f.cmd("--zone=trusted --add-interface=same0")
		h.Sh("ip link add theirs0 type bridge")
		untouched := f.configuration()
		networks := map[*lab.Container]*lab.Network{}
		add := func(n *lab.Network) *lab.Container {
			c := n.Add(h.Container(n.List.Name))
			networks[c] = n
			return c
		}
		trusted := []*lab.Container{
			add(network("theirs", bridge("theirs0", 2), firewall)),
			add(network("routed", gateway(`"type": "ptp"`, 3), firewall)),
			add(network("same", bridge("same0", 4), firewall)),
			add(network("named", bridge("named0", 5), `{"type": "firewall", "backend": "firewalld"}`)),
		}
		others := []*lab.Container{
			add(network("placed", bridge("placed0", 7), firewall)),
			add(network("bare", bridge("bare0", 8))),
		}
		lan := add(network("flat", `{"type": "macvlan", "ipam": {"type": "host-local", "ranges": [[
			{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100", "rangeEnd": "192.0.2.110"}]]}}`, firewall))
		// The bridge has other machines on it, in the containers' subnet.
		neighbour := h.NewNetns("neighbour")
		h.Sh(`ip link add office0 up type bridge; ip link add office1 up master office0 type veth peer name eth0 netns neighbour`)
		neighbour.Sh("ip addr add 172.26.11.7/24 dev eth0; ip link set eth0 up")
		office := add(network("office", `{"type": "bridge", "bridge": "office0", "isGateway": true, "ipam": {"type": "host-local", "ranges": [[
			{"subnet": "172.26.11.0/24", "rangeStart": "172.26.11.100", "rangeEnd": "172.26.11.110"}]]}}`, firewall))
		office.Reaches("172.26.11.1", lab.Port, "host")
		neighbour.Misses("172.26.11.1", lab.Port)
		networks[office].Del(office)
		h.Sh("ip link del office1")
		equal(h, "an address on the LAN", f.cmd("--get-zone-of-source="+lan.IP()+"/32"), "trusted")

		f.reload()
		for _, c := range trusted {
			c.Reaches(lab.HostV4, lab.Port, "host")
		}
		for _, c := range others {
			c.Misses(lab.HostV4, lab.Port)
		}
		equal(h, "links", len(strings.Fields(f.cmd("--zone=trusted --list-interfaces"))), 2) // same0 and named0
		equal(h, "sources", sorted(f.cmd("--zone=trusted --list-sources")), "172.26.2.0/24 172.26.3.0/24")
		contains(h, h.operate("repair"), lan.IP())
		networks[lan].Del(lan)
		isTrusted := func(c *lab.Container) bool {
			return strings.Contains(f.cmd("--zone=trusted --list-sources"), c.IP()+"/32")
		}
		equal(h, "trusted after its DEL", isTrusted(lan), false)

		// An edit reaches only later containers.
		edited := network("edited", bridge("edited0", 1), firewall)
		earlier := edited.Add(h.Container("earlier"))
		add(network("edited", bridge("edited0", 1), `{"type": "firewall", "backend": "iptables"}`)).Misses(lab.HostV4, lab.Port)
		earlier.Reaches(lab.HostV4, lab.Port, "host")
		edited.Del(earlier)

		// A migrated conflist's DEL takes out what the stock plugin put in.
		stock := h.Conflist(`{"cniVersion": "1.0.0", "name": "migrated", "plugins": [` + bridge("stock0", 10) + `, ` + firewall + `]}`).Add(h.Container("stock"))
		equal(h, "trusted by the stock plugin", isTrusted(stock), true)
		network("migrated", bridge("stock0", 10), firewall).Del(stock)
		equal(h, "trusted after our DEL", isTrusted(stock), false)

		// A firewalld that hangs holds up neither a call for long, nor the host lock.
		h.Must(f.daemon.Process.Signal(syscall.SIGSTOP))
		lateNetwork, late, added := network("late", bridge("late0", 9), firewall), h.Container("late"), make(chan error)
		go func() { added <- lateNetwork.TryAdd(late) }()
		h.awaitSuccess("sh", "-c", "! flock -n "+lab.StateDir+"/firewalld.lock true")
		h.run("flock", "-n", lab.StateDir+"/host.lock", "true")
		h.Must(<-added)
		networks[late] = lateNetwork
		h.Must(f.daemon.Process.Signal(syscall.SIGCONT))
		contains(h, h.operate("repair"), "late0")
		late.Reaches(lab.HostV4, lab.Port, "host")

		for c, n := range networks {
			n.Del(c)
		}
		h.operate("reset")
		equal(h, "firewalld's configuration", f.configuration(), untouched)
	})
}

func sorted(words string) string {
	return strings.Join(slices.Sorted(strings.FieldsSeq(words)), " ")
}

// The release had the stock plugin trust each container of a cni/* network, and left
// those of the drop-in to the default zone.
func TestUpgradeBesideFirewalldKeepsWhatContainersReach(t *testing.T) {
	both(t, func(h *host) {
		f := h.startFirewalld("public")
		h.InstallRelease()
		apps := h.Network("apps")
		cni := []*lab.Container{apps.Add(h.Container("old", 8080))}
		const dropInDir = "/run/lab/drop-in"
		h.RunInstalled("drop-in", "install", dropInDir)
		if h.Path = append([]string{dropInDir}, h.Path...); h.Firewall == lab.NFTables {
			h.Write("/etc/nomad-bridge-cni/drop-in.json", `{"backend": "nftables"}`, 0o644)
		}
		nomad := h.Conflist(`{"cniVersion": "0.4.0", "name": "nomad", "plugins": [
			{"type": "bridge", "bridge": "nomad", "isGateway": true, "ipMasq": true,
				"ipam": {"type": "host-local", "ranges": [[{"subnet": "172.26.64.0/20"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
			{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"},
			{"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}]}`)
		builtIn := []*lab.Container{nomad.Add(h.Container("old-built-in", 8081))}
		same := func() {
			h.T.Helper()
			for _, c := range cni {
				c.Reaches(lab.HostV4, lab.Port, "host")
			}
			for _, c := range builtIn {
				c.Misses(lab.HostV4, lab.Port)
			}
			for _, c := range slices.Concat(cni, builtIn) {
				connectsOut(c)
				h.LAN.Misses(c.IP(), lab.Port)
			}
			h.LAN.Reaches(lab.HostV4, 8080, "old")
			h.LAN.Reaches(lab.HostV4, 8081, "old-built-in")
		}
		same()
		h.Upgrade()
		h.RunInstalled("repair")
		f.reload()
		same()
		cni, builtIn = append(cni, apps.Add(h.Container("new"))), append(builtIn, nomad.Add(h.Container("new-built-in")))
		h.RunInstalled("init", "--nomad-bridge")
		same()
		apps.Del(cni...)
		nomad.Del(builtIn...)
		h.RunInstalled("init", "--nomad-bridge")
		equal(h, "trusted links", len(strings.Fields(f.cmd("--zone=trusted --list-interfaces"))), 1)
	})
}

// Docker writes its rules again as soon as firewalld reloads, while we put them back too.
func TestOurReloadOfFirewalldSparesDocker(t *testing.T) {
	both(t, func(h *host) {
		n := h.Network("apps")
		web := n.Add(h.Container("web", 8080))
		h.startFirewalld("public") // later than the container
		d := h.startDocker()
		theirs := d.container("theirs", publish(9000)...)
		h.Sh("iptables -I DOCKER-USER -s " + lab.FarV4 + " -m conntrack --ctstate NEW -j DROP")
		h.operate("repair")
		web.Reaches(lab.HostV4, lab.Port, "host")

		h.Network("apps", `"ingress": "open"`)
		h.operate("init")
		h.await(func() error {
			before := h.Rules()
			if time.Sleep(2 * time.Second); h.Rules() != before {
				return errors.New("dockerd is still writing its rules")
			}
			return h.LAN.Reach(lab.HostV4, 9000, "theirs")
		})
		theirs.Reaches(lab.FarV4, lab.Port, "far")
		h.LAN.Reaches(web.IP(), lab.Port, "web")
		h.LAN.Reaches(lab.HostV4, 8080, "web")
		h.Far.Misses(lab.HostV4, 8080)
		// Where Docker has put its own accepts by now depends on who wrote first.
		contains(h, h.run("iptables", "-S", "DOCKER-USER"), "-s "+lab.FarV4+"/32")
	})
}

func TestFirewalldOnIPTablesIsNotAsked(t *testing.T) {
	both(t, func(h *host) {
		h.Sh("sed -i 's/^FirewallBackend=.*/FirewallBackend=iptables/' /etc/firewalld/firewalld.conf")
		f := h.startFirewalld("external")
		web := h.Network("apps", `"ingress": "open"`).Add(h.Container("web", 8080))
		connectsOut(web)
		h.LAN.Reaches(web.IP(), lab.Port, "web")
		web.Misses(lab.HostV4, lab.Port)
		equal(h, "trusted links", f.cmd("--permanent --zone=trusted --list-interfaces"), "")
	})
}

// The commands are those of docs/other-software.md.
func TestOperatorsZoneClosesTheHost(t *testing.T) {
	on(t, []lab.Firewall{lab.NFTables}, func(h *host) {
		h.startFirewalld("external")
		n := h.Network("apps")
		web := n.Add(h.Container("web", 8080))
		page, err := os.ReadFile(lab.Root() + "/docs/other-software.md")
		h.Must(err)
		const first = "firewall-cmd --permanent --new-zone=jobs"
		_, rest, _ := strings.Cut(string(page), first)
		commands, _, _ := strings.Cut(rest, "```")
		h.Sh(first + commands)
		for _, c := range []*lab.Container{web, n.Add(h.Container("next"))} {
			connectsOut(c)
			c.Misses(lab.HostV4, lab.Port)
		}
		h.LAN.Reaches(lab.HostV4, 8080, "web")
		h.healthy()
	})
}

func TestAgentFollowsFirewalld(t *testing.T) {
	on(t, []lab.Firewall{lab.IPTablesNFT}, func(h *host) {
		f := h.startFirewalld("public")
		web := h.Shipped("bridge").Add(h.Container("web", 8080))
		a := h.StartAgent("--interval", "1h")
		a.AwaitMetric("agent_sweeps_total", 1)
		// The reload flushes iptables, and now loses the binding as well.
		f.cmd("--permanent --zone=trusted --remove-interface=nomad-cni0")
		f.cmd("--reload")
		a.AwaitMetric(`repair_changes_total{kind="firewalld"}`, 1)
		h.await(func() error { return h.LAN.Reach(lab.HostV4, 8080, "web") })
		connectsOut(web)
		equal(h, "the bridge's zone", f.cmd("--get-zone-of-interface=nomad-cni0"), "trusted")
	})
}
