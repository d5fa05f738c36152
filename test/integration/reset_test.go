package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// resetChanges runs reset, and returns what it says that it removes, in order.
func resetChanges(h *lab.Host, args ...string) string {
	h.T.Helper()
	var report struct{ Changes []struct{ Kind, What string } }
	h.Must(json.Unmarshal([]byte(operate(h, append([]string{"reset", "--json"}, args...)...)), &report))
	var lines []string
	for _, change := range report.Changes {
		lines = append(lines, fmt.Sprint(change))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

func TestResetLeavesTheHostAsItWas(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Sysctl("net/ipv4/ip_forward", "0")
		h.Connect()
		h.Sh("iptables -A INPUT -s 203.0.113.1 -j DROP; nft add table inet theirs")
		clean := h.Snapshot()
		readOnly(h, func() { equal(h, "on a new host", operate(h, "reset", "--dry-run"), "Nothing to remove.\n") })

		apps := h.Network("apps", dualStack)
		lan := h.Network("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		web, dead := apps.Add(h.Container("web", 8080)), lan.Add(h.Container("dead", 8081))
		refuses := func(why string) {
			h.T.Helper()
			readOnly(h, func() {
				tryOperate(h, "reset").exits(1, why, "nothing was changed")
				tryOperate(h, "reset", "--dry-run").exits(1, why)
			})
		}
		refuses("container web on network apps is attached")
		dead.Die()
		h.Eventually(func() error {
			if out := operate(h, "list", "--json"); !strings.Contains(out, `"owner": "dead"`) {
				return fmt.Errorf("no container is dead:\n%s", out)
			}
			return nil
		})
		h.Sh("echo junk >" + recordPath(web))
		refuses("damaged")
		h.Sh("rm " + recordPath(web))
		refuses("a container is on bridge")
		answers(h, 8080, web)
		apps.Del(web)
		operate(h, "init")

		var planned string
		readOnly(h, func() { planned = resetChanges(h, "--dry-run") })
		contains(h, planned, "dead container dead", "bridge ", "CNI-FORWARD", "ip_forward was 0", "accept_ra was 1", "network apps")
		contains(h, operate(h, "reset"), "Removed ")
		h.Unchanged(clean)
		equal(h, "again", operate(h, "reset"), "Nothing to remove.\n")

		// Without a dead container, whose teardown takes some things along, both lists agree.
		web = apps.Add(web)
		answers(h, 8080, web)
		apps.Del(web)
		planned = resetChanges(h, "--dry-run")
		equal(h, "what reset removes", resetChanges(h), planned)
		h.Unchanged(clean)
	})
}

func TestResetLeavesWhatIsNotOurs(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Sysctl("net/ipv4/ip_forward", "0")
		h.Connect()
		h.Sh("ip link add theirs0 type bridge; ip addr add 10.1.0.1/24 dev theirs0")
		for _, n := range []*lab.Network{h.Network("apps"), h.Network("guest", delegates(bridge("theirs0", "10.1.0.0/24"), portmap))} {
			n.Del(n.Add(h.Container(n.List.Name, 8080)))
		}
		h.Sh("iptables -A CNI-ADMIN -d 203.0.113.1 -j DROP")
		stock := stockNetwork(h, "stock", bridge("stock0", "10.2.0.0/24"), `{"type": "firewall"}`, portmap).Add(h.Container("stock", 8081))

		contains(h, operate(h, "reset", "--json"), "bridge theirs0, which this plugin did not create", "ports of stock containers", "forwarding, which")
		answers(h, 8081, stock)
		stock.Reaches(lab.FarV4, lab.Port, "far")
		contains(h, h.Rules(), "-A CNI-ADMIN -d 203.0.113.1/32 -j DROP", "-j CNI-ADMIN")
		lacks(h, h.Rules(), "NOMAD-CNI", "nomad_cni {", "172.26.80.0")
		contains(h, h.Sh("ip addr show theirs0"), "10.1.0.1/24")
		equal(h, "route_localnet", h.Sh("cat /proc/sys/net/ipv4/conf/theirs0/route_localnet"), "0\n")
		equal(h, "bridges", strings.Count(h.Sh("ip -o link show type bridge"), "\n"), 2)
	})
}

func TestVMResetRemovesVLANGateways(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.NeedLink("bridge")
		clean := h.Snapshot()
		n := h.Network("tagged", delegates(bridge("br0", "10.1.0.0/24", `"vlan": 100`), portmap))
		n.Del(n.Add(h.Container("web", 8080)))
		operate(h, "reset")
		h.Unchanged(clean)
	})
}
