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

// Only ingress and allowFrom reach running containers. An ADD with any other edit
// may be refused, but must not change what those can do or whom they see.
func TestEditsSpareRunningContainers(t *testing.T) {
	t.Parallel()
	const list = `"delegates": [{"type": "bridge", "bridge": "br0", "isGateway": true, "ipMasq": true, "mtu": 1400,
		"ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}},
		{"type": "firewall"}, {"type": "portmap", "snat": true}]`
	edit := func(name, from, to string, firewalls ...lab.Firewall) {
		scenario(t, name, func(h *lab.Host) {
			routingLAN(h)
			h.Sh("iptables -P FORWARD DROP")
			base := list
			if !strings.Contains(list, from) { // the edit leads to list instead of away from it
				base = strings.Replace(list, to, from, 1)
			}
			old := h.Network("apps", base).Add(h.Container("old", 8080))
			before := connectivity(h, old)
			for path, answer := range before {
				if answer.Server == "" {
					h.T.Fatalf("%s: no answer even before the edit", path)
				}
			}

			if err := h.Network("apps", strings.Replace(base, from, to, 1)).TryAdd(h.Container("new", 8081)); err != nil {
				h.Refused(err, codeConfig)
			}
			for path, answer := range connectivity(h, old) {
				if was := before[path]; answer != was {
					h.T.Errorf("%s: answered by %q, which saw %s; before, by %q, which saw %s", path, answer.Server, answer.Client, was.Server, was.Client)
				}
			}
		}, firewalls...)
	}
	edit("ipMasq off", `"ipMasq": true`, `"ipMasq": false`, lab.IPTablesNFT, lab.NFTables)
	edit("ipMasq on", `"ipMasq": false`, `"ipMasq": true`)
	edit("snat off", `"snat": true`, `"snat": false`)
	edit("masqAll on", `"snat": true`, `"masqAll": true`)
	edit("portmap removed", `, {"type": "portmap", "snat": true}`, ``)
	edit("default route removed", `{"dst": "0.0.0.0/0"}`, `{"dst": "10.9.0.0/16"}`)
	edit("ingressPolicy set", `{"type": "firewall"}`, `{"type": "firewall", "ingressPolicy": "same-bridge"}`)
	edit("mtu raised", `"mtu": 1400`, `"mtu": 1500`)
	edit("gateway moved", `"ipam": {`, `"forceAddress": true, "ipam": {"gateway": "10.1.0.254", `)
}
