package iptables

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/model"
)

// nomadsAccept matches the rule that Nomad itself keeps in its admin chain. Our own
// accepts do its work.
var nomadsAccept = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^-d \S+ -o \S+ -j ACCEPT$`) })

// readAdminChains reports what the operator's chains hold.
func readAdminChains(have Listing, want model.Rules, family model.Family) (readings []firewall.AdminReading) {
	if have.Illegible("filter") {
		return nil
	}
	// A stock plugin may have made the shared chains again since a flush, but not ours.
	oursLost := len(have[admitChain].Rules) == 0 && slices.ContainsFunc(firewall.Rules(want, model.IPTables), func(r firewall.Rule) bool {
		return r.Stage == firewall.Admit && model.FamilyOf(r.Subnet.Addr()) == family
	})
	for _, shared := range want.Chains {
		if shared.Family != family || shared.AdminChain == "" {
			continue
		}
		content := have[Chain{"filter", shared.AdminChain}]
		reached := slices.ContainsFunc(have[forwardChain].Rules, func(spec string) bool { return target(spec) == shared.AdminChain })
		readings = append(readings, firewall.AdminReading{
			Family: family, Name: shared.AdminChain, Unread: content.Unread, Flushed: oursLost || !reached,
			Rules: slices.DeleteFunc(slices.Clone(content.Rules), func(spec string) bool {
				return shared.AdminChain == config.NomadAdminChain && nomadsAccept().MatchString(spec)
			}),
		})
	}
	return readings
}

// findAdminChain enters an admin chain in the listing, with its rules if netlink alone
// can tell them. They are the operator's business, and may be many.
func (r *reader) findAdminChain(ctx context.Context, chain Chain) error {
	size, err := r.find(ctx, chain)
	if size == 0 {
		return err
	}
	content := Content{Unread: true}
	if size <= oneReading {
		rules, err := r.conn.Rules(ctx, r.table(chain.Table), chain.Name)
		if specs, ok := spell(chain, rules, r.family); ok && err == nil {
			content = Content{Rules: specs}
		}
	}
	r.have[chain] = content
	return nil
}

// readUnread fills in the chains that a reading by name has passed over. On a very
// busy host they stay unread.
func (c command) readUnread(ctx context.Context, have Listing) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for chain, content := range have {
		if !content.Unread {
			continue
		}
		chains := []Chain{chain}
		if out, err := c.restore(ctx, listingScript(chains, nil)); err == nil {
			maps.Copy(have, parseChains(out, chains))
		}
	}
}
