package iptables

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// One native nftables rule in the nat table hides all of it from iptables. Containers' chains
// there keep working, so they must still go with their containers. They are found and
// deleted by netlink, which reads any rule.

// hiddenChains holds all chains of such a table. Those for ports have the addresses that
// they lead to.
type hiddenChains map[string][]netip.Addr

func (c command) readHidden(ctx context.Context) (hiddenChains, error) {
	var conn nft.Conn
	defer conn.Close()
	table := c.table("nat")
	names, err := conn.ChainNames(ctx, table)
	if err != nil {
		return nil, err
	}
	chains := hiddenChains{}
	for _, name := range names {
		chains[name] = nil
		if !strings.HasPrefix(name, portChainPrefix) {
			continue
		}
		rules, err := conn.Rules(ctx, table, name)
		if err != nil {
			return nil, err
		}
		for _, rule := range rules {
			if addr := translatedTo(rule, c.family); addr.IsValid() && !slices.Contains(chains[name], addr) {
				chains[name] = append(chains[name], addr)
			}
		}
	}
	return chains, nil
}

// translatedTo returns the address that a port rule leads to, whether iptables wrote it or
// nft has loaded a saved copy of it. The address is not valid for any other rule.
func translatedTo(rule nft.KernelRule, family model.Family) netip.Addr {
	size := family.Unspecified().BitLen() / 8
	for _, expr := range rule.Exprs.All() {
		data := expr.Get(unix.NFTA_EXPR_DATA)
		var octets []byte
		switch expr.Get(unix.NFTA_EXPR_NAME).Text() {
		case "immediate":
			octets = data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VALUE)
		case "target":
			offset := 4 // in struct nf_nat_range
			if data.Get(unix.NFTA_TARGET_REV).Number() == 0 {
				offset = 8 // in struct nf_nat_ipv4_multi_range_compat
			}
			info := data.Get(unix.NFTA_TARGET_INFO)
			isDNAT := data.Get(unix.NFTA_TARGET_NAME).Text() == "DNAT"
			if isDNAT && len(info) >= offset+size {
				octets = info[offset : offset+size]
			}
		}
		if len(octets) == size {
			addr, _ := netip.AddrFromSlice(octets)
			return addr
		}
	}
	return netip.Addr{}
}

// diffHidden removes the chains of removed containers, and those that would lead a dead
// container's ports into one of ours that has its address now.
func diffHidden(s *script, have hiddenChains, want firewall.Target) {
	inUse, removed := map[string]bool{}, map[string]bool{}
	for _, p := range want.PortSets {
		inUse[portChain(p.Owner).Name] = true
	}
	for _, r := range want.Removals {
		removed[portChain(r.Owner).Name] = true
		if r.Stock {
			removed[masqueradeChain(r.Owner).Name] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(have)) {
		addrs := have[name]
		overtaken := slices.ContainsFunc(addrs, func(addr netip.Addr) bool {
			return want.Holders[addr] != "" && !slices.Contains(want.Adding, want.Holders[addr])
		})
		switch {
		case inUse[name]:
		case removed[name] || overtaken:
			s.Note(model.Stale, "chain nat/"+name)
			s.hidden = append(s.hidden, name)
			s.Rewired = append(s.Rewired, addrs...)
		case len(addrs) > 0:
			s.OrphanPorts = append(s.OrphanPorts, firewall.StockContainer{Addrs: addrs})
		}
	}
}

// deleteHidden deletes chains of the nat table, with the jumps to them.
func (c command) deleteHidden(ctx context.Context, names []string) error {
	if len(names) == 0 {
		return nil
	}
	var conn nft.Conn
	defer conn.Close()
	table := c.table("nat")
	jumps := map[string][]uint64{}
	for _, parent := range []string{dnatChain.Name, postrouting.Name} {
		rules, err := conn.Rules(ctx, table, parent)
		if err != nil {
			return err
		}
		for _, rule := range rules {
			if slices.Contains(names, target(sketch(rule, c.family))) {
				jumps[parent] = append(jumps[parent], rule.Handle)
			}
		}
	}
	return conn.DeleteChains(ctx, table, names, jumps)
}
