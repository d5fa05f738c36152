package policy

import (
	"slices"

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
	// FromRuntime means that a CNI call says so. Otherwise the operator's files do.
	FromRuntime bool
	// ConflistDir is where the operator's conflist is. It is empty for a call, and for the drop-in.
	ConflistDir string
}

// operatorsChoice returns what a conflist on disk says.
func operatorsChoice(cfg *config.Network) fileChoice {
	return fileChoice{Network: cfg.Name, File: FileOf(cfg), ConflistDir: cfg.Dir}
}

// Requires implements reconcile.Edit. Each ADD repeats its network's choice, which then changes
// nothing, so a sample will do. If it does change something, Follow asks for the whole ledger.
func (c fileChoice) Requires(ledger.Store) reconcile.Requirements {
	if c.FromRuntime {
		return reconcile.Requirements{Depth: reconcile.Sample}
	}
	return reconcile.Requirements{Depth: reconcile.Whole}
}

// Apply implements reconcile.Edit. A new realm has no text until Follow has read its file.
func (c fileChoice) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	part := PartOf(s)
	if slices.Contains(part.outdated, c) {
		return s
	}
	if c.File != "" && part.realmWith(c.File) == nil {
		part = part.withRealm(StoredRealm{File: c.File})
	}
	return s.WithPart(part.under(c.Network, c.File))
}

// StoppedBy implements reconcile.Edit. If the kernel refuses the new tables, the transaction takes
// the choice back by itself.
func (fileChoice) StoppedBy(model.Failure) bool { return false }

// addArgs is the edit by which an ADD shows its CNI_ARGS to Validate. It changes nothing.
type addArgs struct {
	args config.Args
	// doubt says why the job that they name cannot be believed, or is nil.
	doubt error
}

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

// Edits implements reconcile.Editor. A call may put its network under a policy, but only the
// operator takes it out: a call that lacks the key may come from an older copy of the conflist.
func (Feature) Edits(h *reconcile.Host, occasion reconcile.Occasion, cfg *config.Network, call config.Call) []reconcile.Edit {
	switch occasion {
	case reconcile.OnInit:
		return []reconcile.Edit{operatorsChoice(cfg)}
	case reconcile.OnAdd:
		return editsOnAdd(h.Store, callsChoice(h, cfg), call)
	case reconcile.OnCheck:
		choice := callsChoice(h, cfg)
		if choice.File != "" && storedPart(h.Store).fileOf(cfg.Name) != choice.File {
			return []reconcile.Edit{choice}
		}
	}
	return nil
}

func editsOnAdd(store ledger.Store, choice fileChoice, call config.Call) (edits []reconcile.Edit) {
	// An allocation that is attached again repeats an old ADD, which says nothing of today's conflist.
	repeatsOldAdd := call.Reattach != nil && store.Network(choice.Network) != nil
	if choice.File != "" && !repeatsOldAdd {
		edits = append(edits, choice)
	}
	underPolicy := choice.File != "" || storedPart(store).RealmOf(choice.Network) != nil
	if underPolicy {
		edits = append(edits, addArgs{args: call.Args, doubt: doubtIdentity(store, call.Args)})
	}
	return edits
}

// storedPart returns the realms in force, outside a transaction.
func storedPart(store ledger.Store) Part {
	part, _ := FilesIn(store).Read() // The next transaction meets the same error, and reports it.
	return part
}
