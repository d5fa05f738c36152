package iptables

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

var postrouting = Chain{"nat", "POSTROUTING"}

// masqueradeChain is where a stock plugin with ipMasq puts a container's rules.
func masqueradeChain(owner portmap.Owner) Chain { return Chain{"nat", owner.ChainName("")} }

// stockIn finds containers by the comments that stock plugins write, and
// passes over those whose port chain skip selects.
func stockIn(have Listing, skip func(chain string) bool) []firewall.StockContainer {
	var found firewall.Findings
	seen := map[string]bool{}
	for _, spec := range slices.Concat(have[dnatChain].Rules, have[postrouting].Rules) {
		chain := target(spec)
		if seen[chain] || skip(chain) {
			continue
		}
		seen[chain] = true
		args := Split(spec)
		var stock firewall.StockContainer
		comment := strings.TrimPrefix(args.Value("--comment"), "dnat ")
		if _, err := fmt.Sscanf(comment, "name: %q id: %q", &stock.Owner.Network, &stock.Owner.ContainerID); err != nil {
			continue
		}
		switch chain {
		case portChain(stock.Owner).Name:
			stock.Mappings, stock.Addrs = mappingsIn(have[Chain{"nat", chain}].Rules)
		case masqueradeChain(stock.Owner).Name:
			if source, err := netip.ParsePrefix(args.Value("-s")); err == nil {
				stock.Addrs = []netip.Addr{source.Addr()}
			}
		default:
			continue
		}
		found.Merge(firewall.Findings{Stock: []firewall.StockContainer{stock}})
	}
	return found.Stock
}

// mappingsIn returns the mappings in the rules of a port chain, and the addresses that they lead to.
func mappingsIn(rules []string) (mappings []portmap.Mapping, addrs []netip.Addr) {
	for _, spec := range rules {
		args := Split(spec)
		to, err := netip.ParseAddrPort(args.Value("--to-destination"))
		port, portErr := strconv.ParseUint(args.Value("--dport"), 10, 16)
		if err != nil || portErr != nil {
			continue
		}
		hostIP := model.FamilyOf(to.Addr()).Unspecified()
		if only, err := netip.ParsePrefix(args.Value("-d")); err == nil {
			hostIP = only.Addr()
		}
		mappings = append(mappings, portmap.Mapping{
			Protocol: portmap.Protocol(args.Value("-p")), HostIP: hostIP, HostPort: uint16(port), ContainerPort: to.Port(),
		})
		if !slices.Contains(addrs, to.Addr()) {
			addrs = append(addrs, to.Addr())
		}
	}
	return mappings, addrs
}

// overtaken returns the stock containers whose address a running container of ours
// has now. They must be dead, and their ports would lead into that one.
func overtaken(have Listing, want firewall.Target) (removals []model.Removal) {
	running, wanted := map[string]bool{}, map[string]bool{}
	for _, id := range slices.AppendSeq(slices.Clone(want.Adding), maps.Values(want.Holders)) {
		running[id] = true
	}
	for _, p := range want.PortSets {
		wanted[portChain(p.Owner).Name] = true
	}
	for _, stock := range stockIn(have, func(chain string) bool { return wanted[chain] }) {
		taken := slices.ContainsFunc(stock.Addrs, func(addr netip.Addr) bool { return want.Holders[addr] != "" })
		if taken && !running[config.SafeID(stock.Owner.ContainerID)] {
			removals = append(removals, model.Removal{Owner: stock.Owner, Stock: true})
		}
	}
	return removals
}

// removeContainers deletes the removed containers' rules, except chains that
// are still in use, and returns the names of the chains that it deleted.
func removeContainers(s *script, have Listing, removals []model.Removal, inUse map[string]bool) map[string]bool {
	gone := map[string]bool{}
	unforwarded := map[netip.Addr]bool{}
	for _, r := range removals {
		remove := func(chain Chain, parent, what string) {
			if !have.has(chain) || inUse[chain.Name] || gone[chain.Name] {
				return
			}
			gone[chain.Name] = true
			s.Note(model.Stale, fmt.Sprintf("%s of %s on %s", what, r.Owner.ContainerID, r.Owner.Network))
			s.remove(have, chain, parent)
			_, addrs := mappingsIn(have[chain].Rules)
			s.Rewired = append(s.Rewired, addrs...)
		}
		remove(portChain(r.Owner), dnatChain.Name, "port mappings")
		if !r.Stock {
			continue
		}
		remove(masqueradeChain(r.Owner), postrouting.Name, "masquerade rules")
		for _, addr := range r.Addrs {
			if !unforwarded[addr] {
				unforwarded[addr] = true
				removeStockForwarding(s, have, addr)
			}
		}
	}
	return gone
}

func removeStockForwarding(s *script, have Listing, addr netip.Addr) {
	for _, spec := range stockForwardRules(addr) {
		for range have.count(forwardChain, spec) {
			s.Note(model.Stale, "forward rules of "+addr.String())
			s.edit("-D", forwardChain, spec)
		}
	}
}

// stockForwardRules returns what the stock firewall plugin adds for an address.
func stockForwardRules(addr netip.Addr) []string {
	host := netip.PrefixFrom(addr, addr.BitLen()).String()
	return []string{
		"-d " + host + " -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
		"-s " + host + " -j ACCEPT",
	}
}

// StockForwarded returns the addresses that have the stock firewall plugin's rules.
func (l Listing) StockForwarded() (addrs []netip.Addr) {
	for _, spec := range l[forwardChain].Rules {
		source, err := netip.ParsePrefix(Split(spec).Value("-s"))
		if err != nil || slices.Contains(addrs, source.Addr()) {
			continue
		}
		rules := stockForwardRules(source.Addr())
		isMissing := func(rule string) bool { return l.count(forwardChain, rule) == 0 }
		if slices.Contains(rules, spec) && !slices.ContainsFunc(rules, isMissing) {
			addrs = append(addrs, source.Addr())
		}
	}
	return addrs
}

// AddStockMasquerade writes the rules that a stock plugin with ipMasq would
// have written for the container's addresses, so that its DEL finds them.
func AddStockMasquerade(ctx context.Context, owner portmap.Owner, addrs []netip.Prefix) error {
	chain := masqueradeChain(owner)
	comment := " " + commentSpec(fmt.Sprintf("name: %q id: %q", owner.Network, owner.ContainerID))
	for _, addr := range addrs {
		family := model.FamilyOf(addr.Addr())
		c, err := find(ctx, family)
		if err != nil {
			return err
		}
		err = c.ensure(ctx, sharedSet{[]Chain{chain}, []sharedRule{
			{chain.Table, portmap.Rule{Chain: chain.Name, Spec: "-d " + addr.Masked().String() + comment + " -j ACCEPT"}},
			{chain.Table, portmap.Rule{Chain: chain.Name, Spec: "! -d " + family.Multicast().String() + comment + " -j MASQUERADE"}},
			{chain.Table, portmap.Rule{Chain: postrouting.Name, Spec: "-s " + addr.Addr().String() + comment + " -j " + chain.Name}},
		}})
		if err != nil {
			return err
		}
	}
	return nil
}
