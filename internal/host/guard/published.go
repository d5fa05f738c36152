package guard

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/tc"
	"nomad-bridge-cni/internal/model"
)

// Published drops what the host routes to a subnet with `"ingress": "published"`, unless it has the pass mark.
var Published = Kind{Purpose: 2, Name: `the tc guard of "ingress": "published"`, Area: model.InLinks}

// AdmittedBit is that pass mark.
const AdmittedBit uint32 = 1 << 25

// DetourBits are no pass mark. A feature that encrypts chooses a packet's route by them, whatever any
// guard's rules say of the packet, so every guard must ignore them.
const DetourBits uint32 = 7 << 28

func isPublished(s model.Subnet) bool { return s.Ingress == model.IngressPublished && !s.Part }

// publishedProgram is for what a link sends. It knows the host's own packets by the gateway's address,
// so health checks need no pass mark. Nor do the neighbours on other hosts, or IPv4's running TCP connections.
func publishedProgram(subnets []model.Subnet, gateways []netip.Addr) tc.Program {
	rules := []tc.Rule{tc.Pass.If(tc.Mark(AdmittedBit, AdmittedBit)), tc.Pass.If(acknowledgesIPv4())}
	rules = append(rules, tc.Pass.If(tc.From(netip.MustParsePrefix("fe80::/10")))) // It is never routed.
	for _, gateway := range gateways {
		if slices.ContainsFunc(subnets, func(s model.Subnet) bool { return s.Prefix.Contains(gateway) }) {
			rules = append(rules, tc.Pass.If(tc.From(model.HostPrefix(gateway))))
		}
	}
	for _, s := range subnets {
		if s.Span.IsValid() {
			rules = append(rules, tc.Pass.If(tc.From(s.Span), tc.To(s.Prefix)))
		}
		rules = append(rules, tc.Drop.If(tc.To(s.Prefix)))
	}
	return tc.Compile(tc.Pass, rules...)
}

// addPublishedPassMarks marks what the firewall's rules would let pass. It does not rely on those, which
// may be in iptables and be flushed alone.
func addPublishedPassMarks(b *nft.Builder, subnets []model.Subnet) {
	mark := slices.Concat(nft.SetMark(AdmittedBit, AdmittedBit), nft.Accept())
	fromHost := nft.Meta(nftables.TypeIFIndex, expr.MetaKeyIIF).Is(nft.Native(0)...)
	veths, _ := model.PTPLinks.Prefix()
	for _, s := range subnets {
		f := nft.FamilyOf(s.Prefix.Addr())
		to := slices.Concat(f.Packet(), f.Dst().Inside(s.Prefix))
		leaving := b.Hooked("postrouting", nftables.ChainHookPostrouting, nft.LastOfAll-1)
		for _, admitted := range []nft.Exprs{nft.Established(), nft.DestinationTranslated(), fromHost} {
			leaving(to, admitted, mark)
		}
		if s.Link == "" {
			for _, neighbours := range append([]netip.Prefix{s.Prefix}, s.Siblings...) {
				leaving(to, nft.InLink().Is([]byte(veths)...), f.Src().Inside(neighbours), mark)
			}
			continue
		}
		fromLink := nft.InLink().Is(nft.LinkName(s.Link)...)
		leaving(to, fromLink, mark)
		// br_netfilter has the bridge itself send a translated packet, if its target's MAC is not known yet.
		arriving := b.Hooked("hairpin", nftables.ChainHookPrerouting, nft.LastOfAll)
		arriving(to, fromLink, nft.DestinationTranslated(), mark)
	}
}
