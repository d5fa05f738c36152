package policy

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
)

// fileChoice is the edit that puts a stored network, and so all of its containers, under a policy file.
type fileChoice struct {
	Network string
	// File is empty for none.
	File string
	// FromRuntime means that a CNI call says so, and not a conflist on disk. The disk always wins. The
	// runtime's copy may be the older one, so a call wins only once the runtime has named the file in force.
	FromRuntime bool
}

// Requires implements reconcile.Edit. Each ADD repeats its network's choice, which then changes
// nothing, so a sample will do. If it does change something, Follow asks for the whole ledger.
func (c fileChoice) Requires(ledger.Store) reconcile.Requirements {
	if c.FromRuntime {
		return reconcile.Requirements{Depth: reconcile.Sample}
	}
	return reconcile.Requirements{Depth: reconcile.Whole}
}

// Apply implements reconcile.Edit. A new domain has no text until Follow has read its file.
func (c fileChoice) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	part := PartOf(s)
	part.Domains = slices.Clone(part.Domains)
	entry := Network{Name: c.Network}
	// A network is in two domains if a move was interrupted. Any choice settles that.
	var homes []*StoredDomain
	for i, d := range part.Domains {
		if d.Network(c.Network) != nil {
			homes = append(homes, &part.Domains[i])
			entry = *d.Network(c.Network)
		}
	}
	if len(homes) == 1 && !c.overrules(homes[0].File, entry) {
		return s
	}
	for _, home := range homes {
		home.Networks = slices.DeleteFunc(slices.Clone(home.Networks), func(n Network) bool { return n.Name == c.Network })
	}
	if c.File == "" {
		return s.WithPart(part)
	}

	at, found := slices.BinarySearchFunc(part.Domains, c.File, func(d StoredDomain, file string) int { return strings.Compare(d.File, file) })
	if !found {
		part.Domains = slices.Insert(part.Domains, at, StoredDomain{File: c.File})
	}
	entry.RuntimeAgrees = c.FromRuntime
	part.Domains[at].Networks = append(slices.Clone(part.Domains[at].Networks), entry)
	return s.WithPart(part)
}

// overrules reports whether the choice changes a network's entry in the domain of file.
func (c fileChoice) overrules(file string, entry Network) bool {
	if file == c.File {
		return c.FromRuntime && !entry.RuntimeAgrees // The runtime has caught up with the conflist on disk.
	}
	return !c.FromRuntime || entry.RuntimeAgrees
}

// StoppedBy implements reconcile.Edit. If the kernel refuses the new tables, the transaction takes
// the choice back by itself.
func (fileChoice) StoppedBy(model.Failure) bool { return false }

// addArgs is the edit by which an ADD shows its CNI_ARGS to Validate. It changes nothing.
type addArgs struct{ args config.Args }

// Requires implements reconcile.Edit. If the job asks for a MAC, the sample must include every
// record, since any container may have that MAC.
func (r addArgs) Requires(store ledger.Store) reconcile.Requirements {
	requirements := reconcile.Requirements{Depth: reconcile.Sample}
	if len(requestedMACs(r.args)) == 0 {
		return requirements
	}
	keys, err := store.Keys(ledger.Ready)
	if err != nil {
		requirements.Depth = reconcile.Whole
	}
	requirements.Keys = keys
	return requirements
}

func (addArgs) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot { return s }
func (addArgs) StoppedBy(model.Failure) bool                                  { return false }

// Edits implements reconcile.Editor. A network comes under a policy at the earliest occasion, and
// leaves it at the latest.
func (Feature) Edits(store ledger.Store, occasion reconcile.Occasion, cfg *config.Network, call config.Call) []reconcile.Edit {
	choice := fileChoice{Network: cfg.Name, File: FileOf(cfg), FromRuntime: occasion != reconcile.OnInit}
	var chooses bool
	switch occasion {
	case reconcile.OnAdd:
		return editsOnAdd(store, choice, call)
	case reconcile.OnInit:
		chooses = true
	case reconcile.AfterAdd:
		// An ADD lifts a policy only once it has succeeded, and only if the runtime used to name the file.
		namesNoFile := choice.File == "" && call.Reattach == nil
		chooses = namesNoFile && runtimeHasNamedFile(store, cfg.Name)
	case reconcile.OnCheck:
		// A CHECK brings a policy into force, but never lifts one.
		chooses = choice.File != "" && storedPart(store).fileOf(cfg.Name) != choice.File
	}
	if !chooses {
		return nil
	}
	return []reconcile.Edit{choice}
}

func editsOnAdd(store ledger.Store, choice fileChoice, call config.Call) (edits []reconcile.Edit) {
	// An allocation that is attached again repeats an old ADD, which says nothing of today's conflist.
	repeatsOldAdd := call.Reattach != nil && store.Network(choice.Network) != nil
	if choice.File != "" && !repeatsOldAdd {
		edits = append(edits, choice)
	}
	underPolicy := choice.File != "" || storedPart(store).DomainOf(choice.Network) != nil
	if underPolicy {
		edits = append(edits, addArgs{call.Args})
	}
	return edits
}

// runtimeHasNamedFile reports whether a network is under a policy file that the runtime's calls have named.
func runtimeHasNamedFile(store ledger.Store, network string) bool {
	d := storedPart(store).DomainOf(network)
	return d != nil && d.Network(network).RuntimeAgrees
}

// storedPart returns the domains in force, outside a transaction.
func storedPart(store ledger.Store) Part {
	part, _ := FilesIn(store).Read() // The next transaction meets the same error, and reports it.
	return part
}
