// Package tables makes two nftables tables for each policy domain match a
// model.Scope, whichever backend its networks have.
//
// A container's frame first meets the bridge table, which drops it unless its MAC and
// address belong to its veth. br_netfilter then takes it to the inet table, as routing
// does for every other packet. There an established connection passes at once. A new
// one is screened, and then judged by its source's egress and its target's ingress.
//
// Rules depend only on the policy and the networks. A container is a few set elements,
// and without them it is closed.
package tables

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	nft "github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// TablePrefix starts the name of every policy table.
const TablePrefix = nftables.TableName + "_policy_"

// TableName returns the name of both tables of the domain of a policy file.
func TableName(file string) string { return TablePrefix + shortHash(file)[:8] }

func tableOf(file string, family nft.TableFamily) *nft.Table {
	return &nft.Table{Name: TableName(file), Family: family}
}

// Syncer is not safe for concurrent use.
type Syncer struct {
	Conn *nftables.Conn
	// layouts holds the policies that have been parsed, by their file.
	layouts map[string]parsed
}

type parsed struct {
	text string
	*layout
	err error
}

// Parse is policy.Parse, but remembers each file's last text.
func (s *Syncer) Parse(file, text string) (*spec.Policy, error) {
	l, err := s.layout(file, text)
	if err != nil {
		return nil, err
	}
	return l.Policy, nil
}

// Index returns what model.Domain.Index should be.
func (s *Syncer) Index(file, text string) (string, error) {
	l, err := s.layout(file, text)
	if err != nil {
		return "", err
	}
	return l.index.text, nil
}

func (s *Syncer) layout(file, text string) (*layout, error) {
	if known, ok := s.layouts[file]; ok && known.text == text {
		return known.layout, known.err
	}
	known := parsed{text: text}
	if p, err := spec.Parse(text); err != nil {
		known.err = fmt.Errorf("%s: %w", file, err)
	} else {
		known.layout = layOut(p)
	}
	if s.layouts == nil {
		s.layouts = map[string]parsed{}
	}
	s.layouts[file] = known
	return known.layout, known.err
}

// Report is what a Syncer found.
type Report struct {
	Drift []model.Drift
	// Outdated means that connections may have been judged otherwise than they are now.
	Outdated bool
	// Left are the addresses that have lost their container, or have another.
	Left []netip.Addr
	// Orphans are the addresses of running containers whose elements stay although their
	// records are lost, and OrphanTables the tables that stay for such containers alone.
	Orphans      []netip.Addr
	OrphanTables []string
}

// Merge replaces the report by a later one, but keeps what it says about connections.
func (r *Report) Merge(later Report) {
	later.Left, later.Outdated = slices.Concat(r.Left, later.Left), r.Outdated || later.Outdated
	*r = later
}

// Diff reports what Apply would change, and changes nothing.
func (s *Syncer) Diff(ctx context.Context, want model.Rules) (Report, error) {
	report, _, err := s.diff(ctx, want)
	return report, err
}

// Apply changes every domain's tables in one transaction.
func (s *Syncer) Apply(ctx context.Context, want model.Rules) (Report, error) {
	report, differences, err := s.diff(ctx, want)
	if err == nil {
		_, err = s.Conn.Mend(ctx, differences...)
	}
	return report, err
}

// Update changes only the elements of these members, without reading the kernel, and
// returns how many transactions that took. Both lists have the same domains, whose
// tables the caller must know to be in sync.
func (s *Syncer) Update(ctx context.Context, before, after []model.Domain) (commits uint32, err error) {
	var differences []nftables.Difference
	for i, domain := range after {
		if reflect.DeepEqual(before[i].Members, domain.Members) {
			continue
		}
		x := readIndex(domain.Index)
		old, now := elementsOf(x, before[i].Members), elementsOf(x, domain.Members)
		differences = append(differences, nftables.ElementChange(tableOf(domain.File, nft.TableFamilyINet), old.inet, now.inet),
			nftables.ElementChange(tableOf(domain.File, nft.TableFamilyBridge), old.bridge, now.bridge))
	}
	return s.Conn.Mend(ctx, differences...)
}

// Exists reports whether the kernel has tables for a policy file.
func (s *Syncer) Exists(ctx context.Context, file string) (bool, error) {
	tables, err := s.Conn.Tables(ctx, nft.TableFamilyINet)
	return slices.ContainsFunc(tables, func(t *nft.Table) bool { return t.Name == TableName(file) }), err
}

// Veths returns those of the containers that the kernel's tables for a policy file hold.
func (s *Syncer) Veths(ctx context.Context, file string) (veths []string, err error) {
	plugs, err := s.Conn.ReadSet(ctx, tableOf(file, nft.TableFamilyINet), setPlugs)
	for _, plug := range plugs {
		veths = append(veths, strings.TrimRight(plug.Key, "\x00"))
	}
	return veths, err
}

// found is a domain's tables as the kernel has them.
type found struct {
	tables       []*nft.Table
	inet, bridge nftables.KernelTable
}

func (s *Syncer) read(ctx context.Context) (map[string]found, error) {
	tables, err := s.Conn.Tables(ctx, nft.TableFamilyINet, nft.TableFamilyBridge)
	all := map[string]found{}
	for _, t := range tables {
		if !strings.HasPrefix(t.Name, TablePrefix) || err != nil {
			continue
		}
		have := all[t.Name]
		if have.tables = append(have.tables, t); t.Family == nft.TableFamilyBridge {
			have.bridge, err = s.Conn.ReadTable(ctx, t)
		} else {
			have.inet, err = s.Conn.ReadTable(ctx, t)
		}
		all[t.Name] = have
	}
	return all, err
}

func (s *Syncer) diff(ctx context.Context, want model.Rules) (report Report, differences []nftables.Difference, err error) {
	kernel, err := s.read(ctx)
	if err != nil && len(want.Policies) == 0 && nftables.Absent(err) {
		return report, nil, nil
	} else if err != nil {
		return report, nil, errors.Join(fmt.Errorf("list the policy's nftables: %w", err), context.Cause(ctx))
	}
	remove := func(have found) {
		for _, t := range have.tables {
			report.note(model.Stale, "nftables table "+t.Name)
			differences = append(differences, nftables.Deletion(t))
		}
	}
	for _, domain := range want.Policies {
		have := kernel[TableName(domain.File)]
		if delete(kernel, TableName(domain.File)); len(domain.Families) == 0 {
			remove(have)
			continue
		}
		l, err := s.layout(domain.File, domain.Text)
		if err != nil {
			return report, nil, err
		}
		differences = append(differences, report.compare(l, domain, have, slices.Concat(want.Recorded, want.Members))...)
	}
	// The ledger has lost these domains, which must not open their containers.
	for name, have := range kernel {
		if len(have.running(nil)) > 0 {
			report.OrphanTables = append(report.OrphanTables, name)
			differences = append(differences, report.withoutRemote(name, have))
		} else {
			remove(have)
		}
	}
	return report, differences, nil
}

func (r *Report) note(kind model.DriftKind, what string) {
	if d := (model.Drift{Kind: kind, What: what}); !slices.Contains(r.Drift, d) {
		r.Drift = append(r.Drift, d)
	}
}

// addrs returns the addresses of each owner of elements.
func addrs(elements []nftables.Element) map[string][]netip.Addr {
	byOwner := map[string][]netip.Addr{}
	for _, e := range elements {
		if addr, ok := netip.AddrFromSlice([]byte(e.Key)); ok && strings.HasPrefix(e.Set, setContainers) {
			byOwner[e.Owner] = append(byOwner[e.Owner], addr)
		}
	}
	return byOwner
}

// running returns the addresses of the owners that have none of the known ones, and
// whose veth may still exist.
func (f found) running(known map[netip.Addr]bool) map[string][]netip.Addr {
	owners := addrs(f.inet.Elements)
	for owner, own := range owners {
		if slices.ContainsFunc(own, func(addr netip.Addr) bool { return known[addr] }) {
			delete(owners, owner)
		} else if link, err := rtnl.Host.LinkNamed(owner); link == nil && err == nil {
			delete(owners, owner)
		}
	}
	return owners
}

// compare returns the differences of one domain. recorded are the addresses of all
// containers that the ledger knows, or did before this transaction.
func (r *Report) compare(l *layout, domain model.Domain, have found, recorded []netip.Addr) (differences []nftables.Difference) {
	known := map[netip.Addr]bool{}
	for _, addr := range recorded {
		known[addr] = true
	}
	for _, m := range domain.Members {
		for _, addr := range m.Addrs {
			known[addr] = true
		}
	}
	// A container whose record is lost keeps its elements while they mean what they did. Its
	// network may be lost too, and have been the only one with a bridge, or of an IP version.
	orphans := have.running(known)
	bridged := len(domain.Bridges) > 0 || slices.ContainsFunc(have.bridge.Elements, func(e nftables.Element) bool { return orphans[e.Owner] != nil })
	served := slices.Clone(domain.Families)
	for _, own := range orphans {
		for _, addr := range own {
			served = append(served, model.FamilyOf(addr))
		}
	}
	slices.Sort(served)
	domain.Families = slices.Compact(served)

	wanted, inet, bridge := elementsOf(l.index, domain.Members), inetTable(l, domain), bridgeTable(l, domain)
	if !have.inet.HasSets(inet.Table) || (bridged && !have.bridge.HasSets(bridge.Table)) {
		orphans = nil
	}
	had, has := addrs(have.inet.Elements), addrs(wanted.inet)
	for _, own := range orphans {
		r.Orphans = append(r.Orphans, own...)
	}

	differ := func(want nftables.Table, wanted []nftables.Element, have nftables.KernelTable) {
		want.Elements = slices.Concat(want.Elements, wanted)
		for _, e := range have.Elements {
			if orphans[e.Owner] != nil && slices.ContainsFunc(want.Sets, func(s *nft.Set) bool { return s.Name == e.Set }) {
				want.Elements = append(want.Elements, e)
			}
		}
		if len(orphans) > 0 {
			want.Elements = distinct(want.Elements)
		}
		d := want.DifferenceFrom(have)
		differences = append(differences, d)
		r.noteDifference(r.noteRemote(d, domain), domain, had, has)
	}
	differ(inet.Table, append(wanted.inet, remoteElements(l.index, domain)...), have.inet)
	if bridged {
		differ(bridge.Table, wanted.bridge, have.bridge)
	} else if i := slices.IndexFunc(have.tables, func(t *nft.Table) bool { return t.Family == nft.TableFamilyBridge }); i >= 0 {
		r.note(model.Stale, "nftables table "+have.tables[i].Name)
		differences = append(differences, nftables.Deletion(have.tables[i]))
	}
	return differences
}

// noteDifference takes the owners' addresses as they were, and as they should be.
func (r *Report) noteDifference(d nftables.Difference, domain model.Domain, had, has map[string][]netip.Addr) {
	if d.Rebuilt {
		r.note(model.Missing, "nftables table "+TableName(domain.File)+" for the policy "+domain.File)
	} else if d.Rewritten() {
		r.note(model.Stale, "nftables rules for the policy "+domain.File)
	}
	r.Outdated = r.Outdated || d.Rewritten()
	owners := map[string]bool{}
	for _, e := range slices.Concat(d.Stale, d.Missing) {
		if owners[e.Owner] {
			continue
		}
		owners[e.Owner] = true
		kind, own := model.Missing, has[e.Owner]
		if own == nil {
			kind, own = model.Stale, had[e.Owner]
			// A container that has left with its whole network runs on, and keeps its connections.
			if slices.ContainsFunc(own, domain.Covers) {
				r.Left = append(r.Left, own...)
			}
		}
		if r.Outdated = r.Outdated || (had[e.Owner] != nil && has[e.Owner] != nil); !d.Rewritten() {
			r.note(kind, fmt.Sprintf("policy set elements for %v", own))
		}
	}
}
