package hosts

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"nomad-bridge-cni/test/lab"
)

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
		h.run("flock", "-n", lab.HostLock, "true")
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

// Both releases trust the containers of a cni/* network, and leave those of the drop-in to
// the default zone. The first had the stock plugin do that, for one container at a time.
func TestUpgradeBesideFirewalldKeepsWhatContainersReach(t *testing.T) {
	lab.EachRelease(t, upgradeBesideFirewalld)
}

func upgradeBesideFirewalld(t *testing.T, release lab.Release) {
	both(t, func(h *host) {
		f := h.startFirewalld("public")
		h.Install(release)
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
