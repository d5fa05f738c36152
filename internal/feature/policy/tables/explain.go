package tables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Findings is what the differences of the policy tables mean.
type Findings struct {
	Drift []model.Drift
	// Outdated means that any connection may have been judged otherwise than it would be now,
	// because the rules or the identity of a container of this node differ.
	Outdated bool
	// Left are the addresses that have lost their container, or have another.
	Left []netip.Addr
	// Demoted are the addresses on other nodes that may do less than before: all whose elements have
	// changed, but for those of new containers. Their connections must be judged again even if nothing
	// is Outdated.
	Demoted map[netip.Addr]bool
}

// Explain takes the differences from nft.Conn.Compare or from nft.Between, and the arguments
// that Of made the wanted tables from. It ignores other tables than the policy's.
func Explain(realms []spec.Realm, orphans Orphans, differences []nft.Difference) (f Findings) {
	for _, d := range differences {
		if d.Empty() || !strings.HasPrefix(d.Name, TablePrefix) {
			continue
		}
		realm := realmOfTable(realms, d.Name)
		switch {
		case d.Deleted:
			f.note(model.Stale, "nftables table "+d.Name)
		case slices.Contains(orphans.Tables, d.Name):
			f.note(model.Stale, "policy set elements for other nodes, in "+d.Name)
		case realm != nil:
			f.explainRemote(*realm, d)
			f.explainRules(*realm, d)
			f.explainMembers(*realm, d, inetOf(d, differences))
		}
	}
	slices.SortFunc(f.Left, netip.Addr.Compare)
	f.Left = slices.Compact(f.Left) // Both tables of a realm name the same containers.
	return f
}

// inetOf returns the difference of the inet table of d's realm, which has all of its containers.
func inetOf(d nft.Difference, differences []nft.Difference) nft.Difference {
	at := slices.IndexFunc(differences, func(other nft.Difference) bool { return other.TableID == nft.Inet(d.Name) })
	if at < 0 {
		return d
	}
	return differences[at]
}

func (f *Findings) note(kind model.DriftKind, what string) {
	drift := model.Drift{Kind: kind, What: what}
	if !slices.Contains(f.Drift, drift) {
		f.Drift = append(f.Drift, drift)
	}
}

func (f *Findings) explainRules(realm spec.Realm, d nft.Difference) {
	switch {
	case d.Rebuilt:
		f.note(model.Missing, "nftables table "+d.Name+" for the policy "+realm.File)
	case d.Rewritten():
		f.note(model.Stale, "nftables rules for the policy "+realm.File)
	default:
		return
	}
	f.Outdated = true
}

func (f *Findings) explainRemote(realm spec.Realm, d nft.Difference) {
	stale := false
	for _, e := range d.Stale {
		if isRemote(e) {
			stale = true
			f.demote(remoteAddr(e))
		}
	}
	for _, addr := range furtherLimited(d) {
		f.demote(addr)
	}
	what := "policy set elements for other nodes, under " + realm.File
	switch {
	case d.Rewritten(): // That is the graver finding, and stands for this one.
	case stale:
		f.note(model.Stale, what)
	case slices.ContainsFunc(d.Missing, isRemote):
		f.note(model.Missing, what)
	}
}

// furtherLimited returns the remote addresses that gain an element, which may be that of a limit. It leaves
// out a container that was unknown until now, since that has had no connection.
func furtherLimited(d nft.Difference) (addrs []netip.Addr) {
	arrived := map[netip.Addr]bool{}
	for _, e := range d.Missing {
		if !isRemote(e) {
			continue
		}
		addr := remoteAddr(e)
		family := nft.FamilyOf(addr)
		if e.Set == family.Set(setIdentified) || e.Set == family.Set(setOutsiders) {
			arrived[addr] = true
		}
		addrs = append(addrs, addr)
	}
	return slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return arrived[addr] })
}

func (f *Findings) demote(addr netip.Addr) {
	if f.Demoted == nil {
		f.Demoted = map[netip.Addr]bool{}
	}
	f.Demoted[addr] = true
}

// explainMembers goes through the containers of this node whose elements differ in d.
func (f *Findings) explainMembers(realm spec.Realm, d, inet nft.Difference) {
	before := ownersIn(inet.Have)
	after := ownersIn(inet.Want)
	for _, owner := range changedOwners(d) {
		had, has := before[owner], after[owner]
		kind, addrs := model.Missing, has
		switch {
		case has == nil:
			kind, addrs = model.Stale, had
			// A container that has left with its whole network runs on, and keeps its connections.
			if slices.ContainsFunc(had, realm.Covers) {
				f.Left = append(f.Left, had...)
			}
		case had != nil:
			f.Outdated = true
		}
		if !d.Rewritten() {
			f.note(kind, fmt.Sprintf("policy set elements for %v", addrs))
		}
	}
}

// changedOwners names once each container of this node that has a stale or a missing element.
func changedOwners(d nft.Difference) (names []string) {
	seen := map[string]bool{}
	for _, e := range slices.Concat(d.Stale, d.Missing) {
		if !isRemote(e) && e.Set != setGate && !seen[e.Owner] {
			seen[e.Owner] = true
			names = append(names, e.Owner)
		}
	}
	return names
}
