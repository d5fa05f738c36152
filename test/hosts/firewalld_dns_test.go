package hosts

import (
	"testing"

	"github.com/miekg/dns"

	"nomad-bridge-cni/test/lab"
)

func TestDoctorOpensTheResolverInFirewalld(t *testing.T) {
	on(t, []lab.Firewall{lab.NFTables}, func(h *host) {
		h.startFirewalld("external")
		h.ServeDNS("127.0.0.1:5353", "example.com. 60 A 192.0.2.1")
		// With no firewall entry, the bridge stays in the default zone.
		n := h.Network("apps", `"services": {"upstreams": ["127.0.0.1:5353"]}`, `"delegates": [{"type": "bridge", "isGateway": true,
			"ipam": {"type": "host-local", "subnet": "172.26.8.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]`)
		h.StartAgent()
		c := n.Add(h.Container("web"))
		if _, err := c.Resolve("example.com"); err == nil {
			t.Fatal("the default zone lets DNS pass, so there is nothing to find")
		}

		h.Sh(h.finds("dns-blocked").Fix)
		for _, protocol := range []lab.Protocol{lab.UDP, lab.TCP} {
			reply, err := c.Query(protocol, "172.26.8.1", "example.com", dns.TypeA)
			h.Must(err)
			equal(h, "addresses", len(reply.Answer), 1)
		}
		h.Must(h.lacksFindings("dns-blocked"))
		c.Misses("172.26.8.1", lab.Port)
	})
}
