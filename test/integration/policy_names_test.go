package integration

import (
	"fmt"
	"strings"

	"github.com/miekg/dns"

	"nomad-bridge-cni/test/lab"
)

// farUpstream has the resolver ask the server that serveSites starts.
const farUpstream = `"services": {"upstreams": ["` + lab.FarV4 + `"]}`

// farSite returns the IPv4 and the IPv6 address of one of the far machine's sites.
func farSite(number int) []string {
	return []string{fmt.Sprint("198.51.100.1", number), fmt.Sprint("2001:db8:2::1", number)}
}

// serveSites gives the far machine the addresses of some sites, and a DNS server.
func serveSites(h *lab.Host, sites int) *lab.Upstream {
	h.Connect()
	h.WriteResolvConf("nameserver " + lab.FarV4 + "\n")
	var commands strings.Builder
	for number := range sites {
		fmt.Fprintf(&commands, "addr add %s/24 dev eth0\naddr add %s/64 dev eth0 nodad\n", farSite(number)[0], farSite(number)[1])
	}
	h.Far.Sh("ip -batch - <<END\n" + commands.String() + "END")
	h.Far.Serve(otherPort)
	return h.Far.ServeDNS(lab.FarV4 + ":53")
}

// site expects a far site to answer in both families, or in neither.
func (p *paths) site(open bool, from *lab.Container, number int) *paths {
	for _, addr := range farSite(number) {
		p.expect(open, "the site", from.Netns, addr, lab.Port, "far")
	}
	return p
}

// addressRecords returns the lines of a zone file that give a name some addresses.
func addressRecords(name string, ttl int, addrs ...string) (records []string) {
	for _, addr := range addrs {
		kind := "A"
		if strings.Contains(addr, ":") {
			kind = "AAAA"
		}
		records = append(records, fmt.Sprintf("%s. %d IN %s %s", name, ttl, kind, addr))
	}
	return records
}

// lookUp returns a name's addresses, as one text.
func lookUp(h *lab.Host, c *lab.Container, name string) string {
	h.T.Helper()
	addrs, err := c.Resolve(name)
	h.Must(err)
	return strings.Join(addrs, " ")
}

// mayNotLookUp fails the test unless the container is told that a name does not exist.
func mayNotLookUp(h *lab.Host, c *lab.Container, protocol lab.Protocol, name string) {
	h.T.Helper()
	reply, err := c.Query(protocol, c.Result.DNS.Nameservers[0], name, dns.TypeA)
	h.Must(err)
	if reply.Rcode != dns.RcodeNameError || len(reply.Answer) > 0 {
		h.T.Errorf("%s has looked up %s: %s", c.ID, name, reply)
	}
}
