package iptables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// oneReading is how many chains and rules iptables-nft is given to load at once,
// which takes it a few milliseconds. It starts over whenever any program commits
// meanwhile, so on a busy host a much longer reading would never end.
const oneReading = 400

// Up to worthTrying chains and rules, a whole listing is the cheaper way unless the
// host is very busy, so it gets tryingTime to finish.
const (
	worthTrying = 1500
	tryingTime  = 250 * time.Millisecond
)

// read returns at least the chains that a comparison with want looks at. admin are
// the operator's chains that are known so far.
//
// The legacy variant can only list everything. So does the nft variant while the
// ruleset is small, because only that shows native rules anywhere in a table.
func (c command) read(ctx context.Context, want firewall.Target, admin []model.AdminChain) (Listing, error) {
	if c.variant == Legacy {
		return c.list(ctx)
	}
	r := reader{command: c, relied: want.Uses(model.IPTables, c.family), have: Listing{}, asked: map[Chain]bool{}}
	defer r.conn.Close()
	size, err := r.conn.Size(ctx, r.table("").Family, worthTrying)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.name, err)
	}
	if size <= oneReading {
		return c.list(ctx)
	}
	if size <= worthTrying {
		brief, cancel := context.WithTimeout(ctx, tryingTime)
		defer cancel()
		if have, err := c.list(brief); err == nil {
			return have, nil
		}
	}
	err = r.readRelevant(ctx, want, admin)
	if errors.Is(err, errNotByName) {
		return c.list(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.name, err)
	}
	return r.have, nil
}

var errNotByName = errors.New("iptables-restore did not list the chains")

// reader fills a listing with chains of the nft variant, by name.
type reader struct {
	command
	// relied means that the iptables backend is in use in this family.
	relied bool
	conn   nft.Conn
	have   Listing
	asked  map[Chain]bool
}

func (c command) table(name string) nft.TableID {
	if c.family == model.IPv6 {
		return nft.TableID{Name: name, Family: nftables.TableFamilyIPv6}
	}
	return nft.TableID{Name: name, Family: nftables.TableFamilyIPv4}
}

// readRelevant reads the chains that a comparison with want looks at.
func (r *reader) readRelevant(ctx context.Context, want firewall.Target, admin []model.AdminChain) error {
	chains := []Chain{dnatChain, setMarkChain, masqChain, {"nat", "PREROUTING"}, {"nat", "OUTPUT"}, forwardChain, manglePrerouting}
	for _, own := range ownChains {
		chains = append(chains, own.Chain, Chain{own.Table, own.parent})
	}
	for _, p := range want.PortSets {
		chains = append(chains, portChain(p.Owner))
	}
	for _, removal := range want.Removals {
		chains = append(chains, portChain(removal.Owner), masqueradeChain(removal.Owner))
	}
	if err := r.readChains(ctx, chains); err != nil {
		return err
	}

	// Only the jumps in those chains say which stock containers there are.
	chains = nil
	for _, stock := range stockIn(r.have, func(name string) bool { return r.asked[Chain{"nat", name}] }) {
		chains = append(chains, portChain(stock.Owner), masqueradeChain(stock.Owner))
	}
	if !r.relied && r.have.hasServedNetworks() {
		// The shared chains are about to go, unless any port chain is left.
		names, err := r.conn.ChainNames(ctx, r.table("nat"))
		if err != nil {
			return err
		}
		for _, name := range names {
			if strings.HasPrefix(name, portChainPrefix) {
				chains = append(chains, Chain{"nat", name})
			}
		}
	}
	if err := r.readChains(ctx, chains); err != nil {
		return err
	}

	if err := r.readAdminChains(ctx, want, admin); err != nil {
		return err
	}
	return r.sketchBelow(ctx, filterForward)
}

// sketchBelow sketches the chains to which a chain hands every packet, and so on from those.
func (r *reader) sketchBelow(ctx context.Context, chain Chain) error {
	for _, rule := range r.have.othersIn(chain) {
		next, leads := rule.leadsEveryPacketTo()
		if !leads || r.have[next].Sketch != nil {
			continue
		}
		if err := r.sketchChain(ctx, next); err != nil {
			return err
		}
		if err := r.sketchBelow(ctx, next); err != nil {
			return err
		}
		// It matters whether the other jumps are from INPUT and OUTPUT, which may be long.
		_, end := r.have.placeIn(next, 0, 0)
		if r.have[next].Jumps > 1 && (end == noneReturn || rule.goTo) {
			if err := errors.Join(r.sketchChain(ctx, filterInput), r.sketchChain(ctx, filterOutput)); err != nil {
				return err
			}
		}
	}
	return nil
}

// sketchChain leaves the listing as it is if the chain is empty, or is a target such as LOG.
func (r *reader) sketchChain(ctx context.Context, chain Chain) error {
	found, err := r.conn.Chain(ctx, r.table(chain.Table), chain.Name)
	if found == nil {
		return err
	}
	rules, err := r.conn.Rules(ctx, r.table(chain.Table), chain.Name)
	if len(rules) == 0 {
		return err
	}
	content := r.have[chain]
	content.Jumps = int(found.Get(unix.NFTA_CHAIN_USE).Number()) - len(rules)
	content.Sketch = nil
	for _, rule := range rules {
		content.Sketch = append(content.Sketch, sketch(rule, r.family))
	}
	r.have[chain] = content
	return nil
}

// find enters a chain in the listing if it exists, without rules. Its size is then
// positive, and counts the chain, its rules and the jumps to it.
func (r *reader) find(ctx context.Context, chain Chain) (size int, err error) {
	r.asked[chain] = true
	found, err := r.conn.Chain(ctx, r.table(chain.Table), chain.Name)
	if found == nil {
		delete(r.have, chain)
		return 0, err
	}
	r.have[chain] = Content{}
	return 1 + int(found.Get(unix.NFTA_CHAIN_USE).Number()), nil
}

// readChains reads those of the chains that exist and are new to r.
func (r *reader) readChains(ctx context.Context, chains []Chain) error {
	sizes := map[Chain]int{}
	for _, chain := range chains {
		if r.asked[chain] {
			continue
		}
		size, err := r.find(ctx, chain)
		if err != nil {
			return err
		}
		if size == 0 {
			continue
		}
		// To print any chain, iptables-nft loads all the built-in ones of its table, which
		// may be long. That is worth it only where we must know that it can read them.
		if chain.Table == "filter" || !r.relied {
			rules, err := r.conn.Rules(ctx, r.table(chain.Table), chain.Name)
			if err != nil {
				return err
			}
			if specs, ok := spell(chain, rules, r.family); ok {
				r.have[chain] = Content{Rules: specs}
				continue
			}
		}
		sizes[chain] = size
	}
	return r.listChains(ctx, sizes)
}

// listChains has one iptables-restore print the chains, of which sizes has the
// sizes. It goes on without a chain that has just been deleted or is illegible.
func (r *reader) listChains(ctx context.Context, sizes map[Chain]int) error {
	for {
		maps.DeleteFunc(sizes, func(chain Chain, _ int) bool { return r.have.Illegible(chain.Table) })
		if len(sizes) == 0 {
			return nil
		}
		chains := slices.SortedFunc(maps.Keys(sizes), func(a, b Chain) int { return strings.Compare(a.String(), b.String()) })
		out, listErr := r.restore(ctx, listingScript(chains, sizes))
		printed := parseChains(out, chains)
		if len(printed) == len(chains) {
			if listErr != nil {
				return errNotByName
			}
			maps.Copy(r.have, printed)
			return nil
		}
		// The message for a missing chain can also be that it is incompatible.
		failed := chains[len(printed)]
		size, err := r.find(ctx, failed)
		switch {
		case err != nil:
			return err
		case size == 0:
			delete(sizes, failed)
		case listErr != nil && strings.Contains(listErr.Error(), "is incompatible"):
			r.have[Chain{Table: failed.Table}] = Content{}
		default:
			return errNotByName
		}
	}
}

// listingScript divides the chains into parts of one reading each, since
// iptables-restore loads only what the lines up to the next COMMIT name.
func listingScript(chains []Chain, sizes map[Chain]int) string {
	var script strings.Builder
	for len(chains) > 0 {
		table := chains[0].Table
		script.WriteString("*" + table + "\n")
		load := 0
		for len(chains) > 0 && chains[0].Table == table && load < oneReading {
			script.WriteString("-S " + chains[0].Name + "\n")
			load += sizes[chains[0]]
			chains = chains[1:]
		}
		script.WriteString("COMMIT\n")
	}
	return script.String()
}

// parseChains reads what -S prints for the chains, for as long as that is in order.
func parseChains(out string, chains []Chain) Listing {
	listing := Listing{}
	var current Chain
	for line := range strings.Lines(out) {
		op, rest, _ := strings.Cut(strings.TrimRight(line, " \n"), " ")
		name, spec, _ := strings.Cut(rest, " ")
		next := len(listing)
		declares := op == "-N" || op == "-P"
		switch {
		case declares && next < len(chains) && chains[next].Name == name:
			current = chains[next]
			listing[current] = Content{}
		case op == "-A" && name == current.Name && next > 0:
			listing[current] = Content{Rules: append(listing[current].Rules, spec)}
		}
	}
	return listing
}
