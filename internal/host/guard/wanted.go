package guard

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// TableName is the name of the table that gives both guards their pass marks, in the inet family.
const TableName = "nomad_cni_pass_marks"

// Wanted is where the two guards of every network belong.
type Wanted struct {
	Loopback, Published Attach
}

// Shared returns the guards of the links that belong to no single container.
func Shared(s desired.Snapshot, state desired.State) Wanted {
	w := Wanted{Loopback: Attach{Kind: Loopback}, Published: Attach{Kind: Published}}
	program := loopbackProgram(translated()...)
	for _, name := range localnetLinks(state) {
		w.Loopback.Links = append(w.Loopback.Links, Link{Name: name, Ingress: program})
	}
	var links []string
	for _, subnet := range PublishedIn(state.Rules) {
		if subnet.Link != "" {
			links = model.Union(links, subnet.Link)
		}
	}
	for _, name := range links {
		subnets := slices.DeleteFunc(PublishedIn(state.Rules), func(subnet model.Subnet) bool { return subnet.Link != name })
		w.Published.Links = append(w.Published.Links, Link{Name: name, Egress: publishedProgram(subnets, gatewaysIn(s))})
	}
	return w
}

// localnetLinks returns the shared links on which we or a stock plugin may turn route_localnet on.
func localnetLinks(state desired.State) []string {
	names := slices.Clone(state.Links.Localnet)
	for _, g := range state.Rules.LoopbackGuards {
		if name, many := g.Link.Prefix(); !many {
			names = model.Union(names, name)
		}
	}
	for _, bridge := range state.Links.Bridges {
		if bridge.Localnet {
			names = model.Union(names, bridge.Name)
		}
	}
	for _, link := range state.Links.HostLinks {
		if link.Localnet {
			names = model.Union(names, link.Name)
		}
	}
	return names
}

// With adds the guards of the records' own veths. Only ptp has any.
func (w Wanted) With(s desired.Snapshot, rules model.Rules, records ...*model.Attachment) Wanted {
	w.Loopback.Kind = Loopback
	w.Published.Kind = Published
	for _, rec := range records {
		for _, veth := range desired.OwnLinks(rec).Veths {
			isOwn := veth.Bridge == "" && !slices.Contains(rec.Network.Guarded, model.LinkPattern(veth.Name))
			if !isOwn {
				continue
			}
			if veth.Localnet {
				w.Loopback.Links = append(w.Loopback.Links, Link{Name: veth.Name, Ingress: loopbackProgram(), Shaper: veth.Shaper})
			}
			subnets := slices.DeleteFunc(PublishedIn(rules), func(subnet model.Subnet) bool {
				return subnet.Link != "" || !slices.ContainsFunc(rec.Addrs(), subnet.Prefix.Contains)
			})
			if len(subnets) > 0 {
				program := publishedProgram(subnets, gatewaysIn(s))
				w.Published.Links = append(w.Published.Links, Link{Name: veth.Name, Egress: program, Shaper: veth.Shaper})
			}
		}
	}
	return w
}

// PublishedIn returns the subnets that need the guard Published.
func PublishedIn(rules model.Rules) (subnets []model.Subnet) {
	for _, subnet := range rules.Subnets {
		if isPublished(subnet) {
			subnets = append(subnets, subnet)
		}
	}
	return subnets
}

func gatewaysIn(s desired.Snapshot) (gateways []netip.Addr) {
	for _, n := range s.InForce() {
		for _, pool := range n.Pools {
			for _, r := range pool.Ranges {
				gateways = model.Union(gateways, r.Gateway)
			}
		}
	}
	slices.SortFunc(gateways, netip.Addr.Compare)
	return gateways
}

// Unwanted sorts the guards that some links have, and that w does not ask for. It returns the syncer
// that removes them. The guard of 127.0.0.0/8 stays while route_localnet is on, unless its link is in
// leaving, and kept reports that a bridge has one for that reason.
func (w Wanted) Unwanted(links []model.Link, leaving []string) (_ model.Syncer, kept bool, err error) {
	loopback, err := w.Loopback.strays(links)
	if err != nil {
		return nil, false, err
	}
	loopback.Links = slices.DeleteFunc(loopback.Links, func(link model.Link) bool {
		exposed := rtnl.SettingsOf(link.Index).RouteLocalnet && !slices.Contains(leaving, link.Name)
		kept = kept || (exposed && link.Kind == "bridge")
		return exposed
	})
	published, err := w.Published.strays(links)
	return model.Syncers{loopback, published}, kept, err
}

// strays returns the syncer that takes the guard off those of the links that a does not name.
func (a Attach) strays(links []model.Link) (Detach, error) {
	wanted := map[string]bool{}
	for _, link := range a.Links {
		wanted[link.Name] = true
	}
	others := slices.DeleteFunc(slices.Clone(links), func(link model.Link) bool { return wanted[link.Name] })
	guarded, err := a.Among(others)
	return Detach{Kind: a.Kind, Links: guarded}, err
}

// Tables returns the table of pass marks, or none if no guard needs it. loopback says that a link which
// may be a bridge has the guard of 127.0.0.0/8.
func Tables(rules model.Rules, loopback bool) []nft.Table {
	var b nft.Builder
	if loopback {
		addLoopbackPassMarks(&b)
	}
	addPublishedPassMarks(&b, PublishedIn(rules))
	if len(b.Layout.Chains) == 0 {
		return nil
	}
	return []nft.Table{{TableID: nft.Inet(TableName), Design: b.Layout}}
}
