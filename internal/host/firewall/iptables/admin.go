package iptables

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// An admin chain holds the operator's rules, and a flush takes those along with ours. So
// each comparison notes what the admin chains hold, and the chains that they lead to. A rule
// that has gone while ours are missing too is lost. Any other was deleted on purpose.

// updateAdminChains returns what is known of one family's admin chains after a look at have.
// It leaves out those of which there is nothing to know.
func updateAdminChains(known []model.AdminChain, have Listing, want firewall.Target, family model.Family) (chains []model.AdminChain) {
	if have == nil || have.Illegible("filter") {
		return slices.DeleteFunc(slices.Clone(known), func(c model.AdminChain) bool { return c.Family != family })
	}
	seen := map[string]bool{}
	nomad := nomadRulesFor(want)
	var follow func(name string, flushed bool)
	follow = func(name string, flushed bool) {
		if seen[name] {
			return
		}
		seen[name] = true
		chain := model.AdminChain{Family: family, Name: name}
		if at := indexOfAdminChain(known, family, name); at >= 0 {
			chain = known[at]
		}
		if content := have[Chain{"filter", name}]; !content.Unread {
			chain = withPresentRules(chain, nomad.leaveOut(name, content.Rules), flushed)
		}
		if len(chain.Rules)+len(chain.Lost) > 0 {
			chains = append(chains, chain)
		}
		for _, next := range chainsCalledBy(slices.Concat(chain.Rules, chain.Lost)) {
			follow(next, flushed)
		}
	}
	for _, name := range adminChainsOf(want, family) {
		follow(name, have.showsFlush(name, want, family))
	}
	return chains
}

func adminChainsOf(want firewall.Target, family model.Family) (names []string) {
	for _, shared := range want.Chains {
		if shared.Family == family && shared.AdminChain != "" {
			names = append(names, shared.AdminChain)
		}
	}
	return names
}

func indexOfAdminChain(chains []model.AdminChain, family model.Family, name string) int {
	return slices.IndexFunc(chains, func(c model.AdminChain) bool { return c.Family == family && c.Name == name })
}

// showsFlush reports whether our own rules around an admin chain are missing. A stock plugin
// may have made the shared chains again since a flush, but not ours.
func (l Listing) showsFlush(adminChain string, want firewall.Target, family model.Family) bool {
	reached := slices.ContainsFunc(l[forwardChain].Rules, func(spec string) bool { return target(spec) == adminChain })
	if !reached {
		return true
	}
	return len(l[admitChain].Rules) == 0 && len(renderAll(want, family)[firewall.Admit]) > 0
}

// withPresentRules returns what is known of a chain that now has these rules.
func withPresentRules(chain model.AdminChain, present []string, flushed bool) model.AdminChain {
	isPresent := map[string]bool{}
	for _, spec := range present {
		isPresent[spec] = true
	}
	var missing []string
	if flushed {
		// If some rules are back already, the operator has loaded a version of their own. A
		// drop that it lacks may yet be an oversight, but an accept must not return unasked.
		reloaded := slices.ContainsFunc(chain.Rules, func(spec string) bool { return isPresent[spec] })
		for _, spec := range chain.Rules {
			if !reloaded || !letsPass(spec) {
				missing = append(missing, spec)
			}
		}
	}
	lost := model.Union(slices.Clone(chain.Lost), missing...)
	lost = slices.DeleteFunc(lost, func(spec string) bool { return isPresent[spec] })
	var order []string
	if len(lost) > 0 {
		order = model.Union(slices.Clone(chain.Order), slices.Concat(chain.Rules, chain.Lost)...)
	}
	return model.AdminChain{Family: chain.Family, Name: chain.Name, Rules: present, Lost: lost, Order: order}
}

func letsPass(spec string) bool { return target(spec) == "ACCEPT" || target(spec) == "RETURN" }

// builtinTargets are those of the filter table that take no option, and so look like chains.
var builtinTargets = []string{"ACCEPT", "DROP", "RETURN", "REJECT", "LOG", "NFLOG", "NFQUEUE", "QUEUE", "TRACE", "TARPIT"}

// chainsCalledBy returns the names of the chains that the rules jump or go to, other than
// ours. No option follows the name of a chain.
func chainsCalledBy(specs []string) (names []string) {
	for _, spec := range specs {
		name := outlineOf(spec).target
		isChain := name != "" && strings.HasSuffix(spec, " "+name) && !slices.Contains(builtinTargets, name)
		if isChain && name != admitChain.Name && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// readAdminChains enters in the listing the wanted admin chains, the known ones, and those
// that they lead to.
func (r *reader) readAdminChains(ctx context.Context, want firewall.Target, known []model.AdminChain) error {
	names := append(adminChainsOf(want, r.family), nomadAdminChain.Name)
	for _, chain := range known {
		if chain.Family == r.family {
			names = append(names, chain.Name)
			names = append(names, chainsCalledBy(slices.Concat(chain.Rules, chain.Lost))...)
		}
	}
	for i := 0; i < len(names); i++ {
		chain := Chain{"filter", names[i]}
		if r.asked[chain] {
			continue
		}
		if err := r.readAdminChain(ctx, chain); err != nil {
			return err
		}
		names = append(names, chainsCalledBy(r.have[chain].Rules)...)
	}
	return nil
}

// readAdminChain enters one chain in the listing, with its rules if netlink alone can tell
// them. They are the operator's business, and may be many.
func (r *reader) readAdminChain(ctx context.Context, chain Chain) error {
	size, err := r.find(ctx, chain)
	if size == 0 {
		return err
	}
	content := Content{Unread: true}
	if size <= oneReading {
		rules, err := r.conn.Rules(ctx, r.table(chain.Table), chain.Name)
		specs, spelled := spell(chain, rules, r.family)
		if spelled && err == nil {
			content = Content{Rules: specs}
		}
	}
	r.have[chain] = content
	return nil
}

// readUnread fills in the chains that a reading by name has passed over, and those that they
// lead to. On a very busy host they stay unread.
func (c command) readUnread(ctx context.Context, have Listing) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	var unread []Chain
	for chain, content := range have {
		if content.Unread {
			unread = append(unread, chain)
		}
	}
	for i := 0; i < len(unread); i++ {
		chain := unread[i]
		out, err := c.restore(ctx, listingScript([]Chain{chain}, nil))
		if err != nil {
			continue
		}
		maps.Copy(have, parseChains(out, []Chain{chain}))
		for _, name := range chainsCalledBy(have[chain].Rules) {
			if next := (Chain{chain.Table, name}); have[next].Rules == nil && !slices.Contains(unread, next) {
				unread = append(unread, next)
			}
		}
	}
}
