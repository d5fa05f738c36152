package policy

import (
	"encoding/json"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Part is the feature's share of a snapshot of the ledger.
type Part struct {
	// Realms are in the order of their files.
	Realms []StoredRealm
	// Orphans are the tables of realms that are lost beyond recovery. Only Observe sets them.
	Orphans tables.Orphans

	// guard is what the host has of the guard. Only Observe sets it.
	guard *guardFacts
	// named has the timed elements for the new sets of an edited policy. Only Observe sets it.
	named map[nft.TableID][]nft.Timed

	files Files
	// labelling is the zero value on the fast path, and on most hosts that have no realm.
	labelling labelling
	// outdated are those of this transaction's choices that a call makes from an old copy of its conflist.
	outdated []fileChoice
	// edited says that this transaction has changed Realms.
	edited bool
	// changedFiles has a line for each policy file whose text was found to differ from that in force.
	changedFiles []model.Drift
}

// PartOf returns the feature's part of a snapshot.
func PartOf(s desired.Snapshot) Part { return desired.PartOf[Part](s) }

// StoredRealm is a realm as the ledger keeps it. One without networks asks that its tables be removed.
type StoredRealm struct {
	File string `json:"file"`
	// Text is the last content of File that was a valid policy.
	Text string `json:"-"`
	// Index is one line, made from Text, that says which sets a job belongs in. With it an ADD need
	// not parse the policy.
	Index    string    `json:"-"`
	Networks []Network `json:"networks"`

	// fromSpare says that the realm's own file is lost or damaged.
	fromSpare bool
}

// Network is a network's place in a realm. It holds for all of the network's containers.
type Network struct {
	Name string `json:"name"`
	// Copy has the content of the network's own file, in case that is lost.
	Copy json.RawMessage `json:"copy,omitempty"`
	// Unrecorded is where release 1.1.0 noted the containers that ran without a record when the
	// network joined. The first full comparison labels their veths instead.
	Unrecorded []spec.Member `json:"unrecorded,omitempty"`
}

// Network returns the realm's network of that name, or nil.
func (d StoredRealm) Network(name string) *Network {
	if i := slices.IndexFunc(d.Networks, func(n Network) bool { return n.Name == name }); i >= 0 {
		return &d.Networks[i]
	}
	return nil
}

// networksNotIn returns those of the realm's networks that the other lacks.
func (d StoredRealm) networksNotIn(other StoredRealm) []Network {
	return slices.DeleteFunc(slices.Clone(d.Networks), func(n Network) bool { return other.Network(n.Name) != nil })
}

// fileOf returns the policy file that a network is under, or "".
func (p Part) fileOf(network string) string {
	if d := p.RealmOf(network); d != nil {
		return d.File
	}
	return ""
}

// RealmOf returns the realm that a network is in, or nil.
func (p Part) RealmOf(network string) *StoredRealm {
	if i := slices.IndexFunc(p.Realms, func(d StoredRealm) bool { return d.Network(network) != nil }); i >= 0 {
		return &p.Realms[i]
	}
	return nil
}

// realmWith returns the realm of a policy file, or nil.
func (p Part) realmWith(file string) *StoredRealm {
	if i := slices.IndexFunc(p.Realms, func(d StoredRealm) bool { return d.File == file }); i >= 0 {
		return &p.Realms[i]
	}
	return nil
}

// withRealm returns the part with one more realm.
func (p Part) withRealm(d StoredRealm) Part {
	p.Realms = append(slices.Clone(p.Realms), d)
	slices.SortFunc(p.Realms, func(a, b StoredRealm) int { return strings.Compare(a.File, b.File) })
	return p
}

// under returns the part with a network in the realm of file, which must exist, and in no other.
// With "" it is in none. A network is in two realms if a move was interrupted, and this settles that.
func (p Part) under(network, file string) Part {
	entry := Network{Name: network}
	if home := p.RealmOf(network); home != nil {
		entry = *home.Network(network)
	}
	p.Realms = slices.Clone(p.Realms)
	for i, d := range p.Realms {
		isIn := d.Network(network) != nil
		switch {
		case d.File == file && !isIn:
			p.Realms[i].Networks = append(slices.Clone(d.Networks), entry)
		case d.File != file && isIn:
			p.Realms[i].Networks = slices.DeleteFunc(slices.Clone(d.Networks), func(n Network) bool { return n.Name == network })
		}
	}
	return p
}

// networks returns the names of all networks that are under a policy.
func (p Part) networks() (names []string) {
	for _, d := range p.Realms {
		for _, n := range d.Networks {
			names = append(names, n.Name)
		}
	}
	return names
}

// emptiedFiles returns the policy files that no network names any more.
func (p Part) emptiedFiles() (files []string) {
	for _, d := range p.Realms {
		if len(d.Networks) == 0 {
			files = append(files, d.File)
		}
	}
	return files
}

// Needs implements desired.Part. Traffic between the containers of one bridge must reach the
// tables. Between the networks of one realm the policy decides, and not the private default.
func (p Part) Needs(s desired.Snapshot) (needs desired.Needs) {
	for _, stored := range p.Realms {
		d := withoutMembers(s, stored)
		needs.Filtered = append(needs.Filtered, d.Bridges...)
		needs.Joined = append(needs.Joined, d.Subnets)
	}
	return needs
}

// AddTo implements desired.Part. The tables bind each address to one veth, so on these networks an
// address proves its job.
func (p Part) AddTo(directory *model.Directory, s desired.Snapshot) {
	directory.Verified = append(directory.Verified, p.networks()...)
	for _, stored := range p.Realms {
		for _, m := range unrecordedMembers(s, stored) {
			directory.Local[m.Network] = append(directory.Local[m.Network], model.Container{Addrs: m.Addrs, Job: m.Job})
		}
	}
}
