package integration

import (
	"net"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// connectivity tries each way in and out of a container on port 8080, and says
// who answered and which client it saw.
func connectivity(h *lab.Host, c *lab.Container) map[string]lab.Answer {
	h.T.Helper()
	paths := []struct {
		name string
		ask  func() (lab.Answer, error)
	}{
		{"out to the LAN", func() (lab.Answer, error) { return c.Ask(lab.TCP, lab.LANV4, lab.Port) }},
		{"the LAN to its port", func() (lab.Answer, error) { return h.LAN.Ask(lab.TCP, lab.HostV4, 8080) }},
		{"localhost to its port", func() (lab.Answer, error) { return h.Ask(lab.TCP, localhost, 8080) }},
		{"itself to its port", func() (lab.Answer, error) { return c.Ask(lab.TCP, lab.HostV4, 8080) }},
		{"a full-size datagram from the host", func() (lab.Answer, error) { return askWithDatagram(h.Netns, c.IP(), 1472) }},
	}
	replies := make([]lab.Answer, len(paths))
	together(h, len(paths), func(i int) error {
		replies[i], _ = paths[i].ask() // no reply is an outcome to compare
		return nil
	})
	seen := map[string]lab.Answer{}
	for i, path := range paths {
		seen[path.name] = lab.Answer{Server: replies[i].Server, Client: replies[i].Client}
	}
	return seen
}

func askWithDatagram(client *lab.Netns, host string, size int) (lab.Answer, error) {
	const wait = 3 * time.Second
	conn, err := client.Dial(lab.UDP, host, lab.Port, wait)
	if err != nil {
		return lab.Answer{}, err
	}
	defer conn.Close()
	if _, err := conn.Write(make([]byte, size)); err != nil {
		return lab.Answer{}, err
	}
	// Exchange sends a small datagram of its own to a bare UDP connection.
	return lab.Exchange(struct{ net.Conn }{conn}, wait)
}

// editable is the list that the tests below edit.
const editable = `"delegates": [{"type": "bridge", "bridge": "br0", "isGateway": true, "ipMasq": true, "mtu": 1400,
	"ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}},
	{"type": "firewall"}, {"type": "portmap", "snat": true}]`

// runningUnder attaches a container to the network "apps". unaffected fails the test
// if its connectivity has changed since.
func runningUnder(h *lab.Host, list string) (unaffected func()) {
	h.T.Helper()
	routingLAN(h)
	h.Sh("iptables -P FORWARD DROP")
	c := h.Network("apps", list).Add(h.Container("old", 8080))
	before := connectivity(h, c)
	for path, answer := range before {
		if answer.Server == "" {
			h.T.Fatalf("%s: no answer even before the edit", path)
		}
	}
	return func() {
		h.T.Helper()
		for path, answer := range connectivity(h, c) {
			if was := before[path]; answer != was {
				h.T.Errorf("%s: answered by %q, which saw %s; before, by %q, which saw %s", path, answer.Server, answer.Client, was.Server, was.Client)
			}
		}
	}
}

// Only ingress and allowFrom reach running containers. No other edit may change what
// those can do or whom they see.
func TestEditsSpareRunningContainers(t *testing.T) {
	t.Parallel()
	edited := func(from, to string) string { return strings.Replace(editable, from, to, 1) }
	edit := func(name, before, after string, firewalls ...lab.Firewall) {
		scenario(t, name, func(h *lab.Host) {
			unaffected := runningUnder(h, before)
			h.Network("apps", after).Add(h.Container("new", 8081))
			unaffected()
		}, firewalls...)
	}
	noMasq := edited(`"ipMasq": true`, `"ipMasq": false`)
	edit("nothing", editable, editable)
	edit("ipMasq off", editable, noMasq, lab.IPTablesNFT, lab.NFTables)
	edit("ipMasq on", noMasq, editable)
	edit("snat off", editable, edited(`"snat": true`, `"snat": false`))
	edit("masqAll on", editable, edited(`"snat": true`, `"masqAll": true`))
	edit("portmap removed", editable, edited(`, {"type": "portmap", "snat": true}`, ``))
	edit("default route removed", editable, edited(`"0.0.0.0/0"`, `"10.9.0.0/16"`))
	edit("ingressPolicy set", editable, edited(`{"type": "firewall"}`, `{"type": "firewall", "ingressPolicy": "same-bridge"}`))
	edit("mtu raised", editable, edited(`"mtu": 1400`, `"mtu": 1500`))
	scenario(t, "ipMasq off, by init", func(h *lab.Host) {
		unaffected := runningUnder(h, editable)
		h.Network("apps", noMasq)
		operate(h, "init")
		unaffected()
	})
}

func TestEditOfIPMasqReachesLaterContainers(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		routingLAN(h)
		seenAs := func(c *lab.Container) string {
			answer, err := c.Ask(lab.TCP, lab.LANV4, lab.Port)
			h.Must(err)
			return answer.Client.String()
		}
		n := h.Network("apps", editable)
		n.Add(h.Container("first"))
		routed := h.Network("apps", strings.Replace(editable, `"ipMasq": true`, `"ipMasq": false`, 1)).Add(h.Container("routed"))
		equal(h, "source after ipMasq went off", seenAs(routed), routed.IP())
		equal(h, "source after ipMasq came back", seenAs(n.Add(h.Container("masqueraded"))), lab.HostV4)
	})
}

func TestRulesDoNotGrowWithContainersAfterAnEditOfIPMasq(t *testing.T) {
	t.Parallel()
	noMasq := strings.Replace(editable, `"ipMasq": true`, `"ipMasq": false`, 1)
	for name, lists := range map[string][2]string{"off": {editable, noMasq}, "on": {noMasq, editable}} {
		scenario(t, name, func(h *lab.Host) {
			h.Network("apps", lists[0]).Add(h.Container("old"))
			n := h.Network("apps", lists[1])
			n.Add(h.Container("first"))
			rules := ownRules(h)
			contains(h, rules, "masquerade")
			n.Add(h.Container("second"))
			n.Add(h.Container("third"))
			equal(h, "rules after two more containers", ownRules(h), rules)
			nothingToRepair(h, "after the ADDs")
		})
	}
}

// A plain firewall entry opens a container's address by default. One with an
// ingressPolicy is left to the stock plugin, which does not.
func TestEditOfIngressPolicyLeavesRunningContainersOpen(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		routingLAN(h)
		h.Sh("iptables -P FORWARD DROP")
		const routed = `"masquerade": false`
		old := h.Network("apps", editable, routed).Add(h.Container("old"))
		h.LAN.Reaches(old.IP(), lab.Port, old.Name)
		isolated := strings.Replace(editable, `{"type": "firewall"}`, `{"type": "firewall", "ingressPolicy": "same-bridge"}`, 1)
		young := h.Network("apps", isolated, routed).Add(h.Container("young"))
		h.LAN.Reaches(old.IP(), lab.Port, old.Name)
		h.Reaches(young.IP(), lab.Port, young.Name)
		h.LAN.Misses(young.IP(), lab.Port)
	})
}

// With forceAddress, the stock bridge plugin removes the gateway that running
// containers use. Such an ADD may be refused.
func TestMovedGatewaySparesRunningContainers(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		routingLAN(h)
		old := h.Network("apps", editable).Add(h.Container("old", 8080))
		moved := strings.Replace(editable, `"ipam": {`, `"forceAddress": true, "ipam": {"gateway": "10.1.0.254", `, 1)
		if err := h.Network("apps", moved).TryAdd(h.Container("new", 8081)); err != nil {
			h.Refused(err, codeConfig)
		}
		old.Sh("ip neigh flush all")
		old.Reaches(lab.LANV4, lab.Port, "lan")
	})
}
