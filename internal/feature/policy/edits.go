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

// Choice is the edit that puts a stored network, and so all of its containers, under a policy file.
type Choice struct {
	Network string
	// File is empty for none.
	File string
	// FromRuntime means that a CNI call says so, and not a conflist on disk. The runtime's copy may be
	// the older one, so it overrules only what the runtime has said before.
	FromRuntime bool
}

// Requires implements reconcile.Edit. Each ADD repeats its network's choice, which then changes
// nothing. Follow asks for the whole ledger if it does.
func (c Choice) Requires(ledger.Store) reconcile.Requirements {
	if c.FromRuntime {
		return reconcile.Requirements{Depth: reconcile.Sample}
	}
	return reconcile.Requirements{Depth: reconcile.Whole}
}

// Apply implements reconcile.Edit. A new domain has no text until Follow has read its file.
func (c Choice) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	part := PartOf(s)
	part.Domains = slices.Clone(part.Domains)
	entry := Network{Name: c.Network}
	if current := part.DomainOf(c.Network); current != nil {
		entry = *current.Network(c.Network)
		if !c.overrules(current.File, entry) {
			return s
		}
		current.Networks = slices.DeleteFunc(slices.Clone(current.Networks), func(n Network) bool { return n.Name == c.Network })
	}
	if c.File == "" {
		return s.WithPart(part)
	}

	at, found := slices.BinarySearchFunc(part.Domains, c.File, func(d Stored, file string) int { return strings.Compare(d.File, file) })
	if !found {
		part.Domains = slices.Insert(part.Domains, at, Stored{File: c.File})
	}
	entry.FromRuntime = c.FromRuntime
	part.Domains[at].Networks = append(slices.Clone(part.Domains[at].Networks), entry)
	return s.WithPart(part)
}

// overrules reports whether the choice changes a network's entry in the domain of file.
func (c Choice) overrules(file string, entry Network) bool {
	if file == c.File {
		return c.FromRuntime && !entry.FromRuntime // the runtime has caught up
	}
	return !c.FromRuntime || entry.FromRuntime
}

// StoppedBy implements reconcile.Edit. If the kernel refuses the new tables, the transaction takes
// the choice back by itself.
func (Choice) StoppedBy(model.Failure) bool { return false }

// request is the edit by which an ADD shows its CNI_ARGS to Validate. It changes nothing.
type request struct {
	network string
	args    config.Args
}

// Requires has the sample include every record if the job asks for a MAC, which any of them may have.
func (r request) Requires(store ledger.Store) reconcile.Requirements {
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

func (request) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot { return s }
func (request) StoppedBy(model.Failure) bool                                  { return false }

// Edits implements reconcile.Editor.
func (Feature) Edits(store ledger.Store, occasion reconcile.Occasion, cfg *config.Network, call config.Call) (edits []reconcile.Edit) {
	choice := Choice{Network: cfg.Name, File: FileOf(cfg), FromRuntime: occasion != reconcile.OnInit}
	inForce := func() *Stored {
		part, _ := FilesIn(store).Read() // the transaction reports an error
		return part.DomainOf(cfg.Name)
	}
	// An allocation that is attached again repeats an old ADD, which says nothing of today's conflist.
	repeatsOldAdd := call.Reattach != nil && store.Network(cfg.Name) != nil

	switch occasion {
	case reconcile.OnInit:
		edits = append(edits, choice)
	case reconcile.OnAdd:
		if choice.File != "" && !repeatsOldAdd {
			edits = append(edits, choice)
		}
		if choice.File != "" || inForce() != nil {
			edits = append(edits, request{cfg.Name, call.Args})
		}
	case reconcile.AfterAdd: // the runtime has stopped naming a file
		if choice.File != "" || call.Reattach != nil {
			break
		}
		if d := inForce(); d != nil && d.Network(cfg.Name).FromRuntime {
			edits = append(edits, choice)
		}
	case reconcile.OnCheck: // it brings a policy into force, but never lifts one
		if choice.File == "" {
			break
		}
		if d := inForce(); d == nil || d.File != choice.File {
			edits = append(edits, choice)
		}
	}
	return edits
}
