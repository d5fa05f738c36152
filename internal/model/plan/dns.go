package plan

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/model"
)

// withDNS returns the delegates' result with the DNS settings that the container is to have. Field by field, a
// "dns" key wins over the host's nameserver, and that over what IPAM has said.
func (p *Plan) withDNS(res *current.Result) *current.Result {
	out := *res
	if gateway := p.nameserverIn(res); gateway.IsValid() {
		out.DNS.Nameservers = []string{gateway.String()}
		out.DNS.Search = p.searchList(res.DNS.Search)
		for _, delegate := range p.Config.Delegates {
			var written types.DNS
			text, _ := delegate.Entry.Lookup("dns")
			if json.Unmarshal(text, &written) == nil {
				out.DNS = override(out.DNS, written)
			}
		}
	}
	out.DNS = override(out.DNS, p.Config.DNS)
	return &out
}

// override returns dns with each field that by sets in place of its own.
func override(dns, by types.DNS) types.DNS {
	dns.Domain = cmp.Or(by.Domain, dns.Domain)
	if len(by.Nameservers) > 0 {
		dns.Nameservers = by.Nameservers
	}
	if len(by.Search) > 0 {
		dns.Search = by.Search
	}
	if len(by.Options) > 0 {
		dns.Options = by.Options
	}
	return dns
}

// nameserverIn returns the gateway at which the host answers the container's queries, if it does. There is only one,
// since musl asks all nameservers at once. IPv4 comes first.
func (p *Plan) nameserverIn(res *current.Result) netip.Addr {
	if p.Network.Nameserver == nil {
		return netip.Addr{}
	}
	for _, family := range model.Families {
		for _, ip := range res.IPs {
			addr, _ := netip.AddrFromSlice(ip.Gateway)
			addr = addr.Unmap()
			isOurs := slices.ContainsFunc(p.Network.Gateways(), func(g model.Gateway) bool { return g.Addr == addr })
			if isOurs && model.FamilyOf(addr) == family {
				return addr
			}
		}
	}
	return netip.Addr{}
}

// searchList returns the domain of the job's namespace, and then those that IPAM has given, or else the host's.
// A job whose namespace is not known gets no such domain, since a guess would lead it to another tenant's services.
func (p *Plan) searchList(fromIPAM []string) []string {
	others := fromIPAM
	if len(others) == 0 {
		others = p.facts.SearchDomains()
	}
	namespace := p.Call.Args.Job().Namespace
	if !isLabel(namespace) {
		return others
	}
	return model.Union([]string{namespace + "." + p.Network.Nameserver.Domain}, others...)
}

// isLabel reports whether a text can stand between two dots of a name in resolv.conf.
func isLabel(text string) bool {
	const (
		longest = 63
		allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"
	)
	return text != "" && len(text) <= longest && strings.Trim(text, allowed) == ""
}
