package reconcile

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/model/plan"
)

// Feature is an optional part of the product, with keys, files and rules of its own. Each main
// function lists those that its program has.
//
// A transaction calls the methods in the order in which they stand here. The interfaces below add
// steps that not every feature needs. Packages command, survey and duty have those for its
// commands, its checks and metrics, and the agent's duties.
type Feature interface {
	// Extension reads and validates the feature's keys in a conflist.
	config.Extension
	// Load reads the feature's files. At the depth Sample it need read only what the edits can
	// affect. It returns a part even with an error.
	Load(h *Host, depth Depth, edits []Edit) (desired.Part, error)
	// Validate refuses a change that would break one of the feature's promises.
	Validate(c Change) error
	// Store writes the feature's files as the change leaves them.
	Store(h *Host, c Change) error
	// Desired returns what the feature wants the host to have. It does no I/O.
	Desired(s desired.Snapshot, facts desired.Facts) Wants
}

// Wants is what a feature asks of the host, in the order in which it is brought about.
type Wants struct {
	// Close removes what must not outlast the rules that guard it. It may be nil.
	Close model.Syncer
	// Tables are written before the core's own rules, which are what lets traffic in.
	Tables Tables
	// Open comes last, and only if the tables are in order. It may be nil.
	//
	// The fast path runs Close and Open only if an edit changes their values, so both must be plain data.
	Open model.Syncer
	// Drift is what the feature knows to differ without a look at the kernel.
	Drift []model.Drift
}

// Change is what a transaction does to the ledger.
type Change struct {
	Before, After desired.Snapshot
	Edits         []Edit
	// Depth says how much of the ledger the snapshots hold.
	Depth Depth
	// LooksOnly means that the change will not be stored, so the host is to be compared with what is in force.
	LooksOnly bool
}

// ErrNoFastPath makes a transaction start over, with the whole ledger and a full comparison. A feature
// returns it if it cannot do a step at the depth Sample.
var ErrNoFastPath = errors.New("the edit needs a full comparison")

// Follower is a feature whose files follow from more than its own edits: from the networks that
// come and go, or from a file of the operator's. It is called after the edits, before Validate.
type Follower interface {
	Follow(ctx context.Context, h *Host, c Change) (desired.Part, error)
}

// NetworkKeeper is a feature that has copies of some networks in its own files. It returns those that
// the snapshot lacks, and the transaction stores them again.
type NetworkKeeper interface {
	LostNetworks(s desired.Snapshot) []model.Network
}

// Observer is a feature whose desired state depends on facts about the host. It returns its part
// with those facts added. It is called once before Desired, and never on the fast path.
type Observer interface {
	Observe(ctx context.Context, h *Host, before, after desired.Snapshot) (desired.Part, error)
}

// Localizer is a feature that completes a configuration with what holds on this host, before a
// plan is made from it. The configuration that it returns must serve a DEL even after an error.
type Localizer interface {
	Localize(store ledger.Store, cfg *config.Network) (*config.Network, error)
}

// PlanChecker is a feature that cannot serve every kind of network.
type PlanChecker interface {
	CheckPlan(p *plan.Plan) error
}

// Occasion is a moment at which a configuration comes into force.
type Occasion int

// The occasions.
const (
	// OnAdd is an ADD's first transaction.
	OnAdd Occasion = iota
	// OnCheck is a CHECK of a running container.
	OnCheck
	// OnInit is the operator, or the agent, putting a conflist on disk into force. It has no call.
	OnInit
)

// Editor is a feature whose keys lead to edits of the ledger.
type Editor interface {
	Edits(h *Host, occasion Occasion, cfg *config.Network, call config.Call) []Edit
}

// Preparer is a feature with slow work to do before some of its edits, such as asking another
// process. It is called before the host lock is taken, and cannot stop the transaction.
type Preparer interface {
	Prepare(ctx context.Context, h *Host, edits []Edit)
}

// Admitter is a feature that must agree to a new container between an ADD's two transactions, when
// that has its addresses and is still closed. It is called without the host lock, and may wait.
// Unless it fails, done is called once the ADD has ended.
type Admitter interface {
	Admit(ctx context.Context, h *Host, rec *model.Attachment) (done func(), err error)
}

// AddrReleaser is a feature that must finish with a removed container's addresses before they are
// freed. It is called without the host lock.
type AddrReleaser interface {
	ReleaseAddrs(store ledger.Store, rec *model.Attachment) error
}

// Resetter is a feature with files for `reset` to delete. Its rules and links are gone by then.
type Resetter interface {
	Reset(store ledger.Store, s desired.Snapshot, dryRun bool) (Cleared, error)
}

// ServiceLister is a feature whose services lie behind a Network's Virtual ranges. domain is its Nameserver's.
type ServiceLister interface {
	ListServices(store ledger.Store, domain string) ([]model.Service, error)
}

// Stateless gives a feature that has no keys, files or rules the methods of a Feature.
type Stateless struct{ config.NoKeys }

// Load implements Feature.
func (Stateless) Load(*Host, Depth, []Edit) (desired.Part, error) { return noPart{}, nil }

type noPart struct{}

func (noPart) Needs(desired.Snapshot) desired.Needs     { return desired.Needs{} }
func (noPart) AddTo(*model.Directory, desired.Snapshot) {}

// Validate implements Feature.
func (Stateless) Validate(Change) error { return nil }

// Store implements Feature.
func (Stateless) Store(*Host, Change) error { return nil }

// Desired implements Feature.
func (Stateless) Desired(desired.Snapshot, desired.Facts) Wants { return Wants{} }

// Features is the list that a main function gives.
type Features []Feature

// Implementing returns those of the features that have the optional interface I.
func Implementing[I any](features Features) (found []I) {
	for _, feature := range features {
		if optional, ok := feature.(I); ok {
			found = append(found, optional)
		}
	}
	return found
}

// Schema returns the parser of conflists that knows the features' keys.
func (features Features) Schema() config.Schema { return Implementing[config.Extension](features) }

// FeatureEdits returns the edits that a configuration leads to on an occasion.
func (h *Host) FeatureEdits(occasion Occasion, cfg *config.Network, call config.Call) (edits []Edit) {
	for _, editor := range Implementing[Editor](h.Features) {
		edits = append(edits, editor.Edits(h, occasion, cfg, call)...)
	}
	return edits
}

// ReleaseAddrs lets the features finish with the addresses of an attachment that has been
// withdrawn. They must not be freed unless it succeeds.
func (h *Host) ReleaseAddrs(rec *model.Attachment) (err error) {
	for _, releaser := range Implementing[AddrReleaser](h.Features) {
		err = errors.Join(err, releaser.ReleaseAddrs(h.Store, rec))
	}
	return err
}

// DriftKinder is a feature that reports kinds of drift of its own.
type DriftKinder interface {
	DriftKinds() []model.DriftKind
}

// DriftKinds returns the core's and the features'.
func (features Features) DriftKinds() []model.DriftKind {
	kinds := slices.Clone(model.DriftKinds)
	for _, feature := range Implementing[DriftKinder](features) {
		kinds = append(kinds, feature.DriftKinds()...)
	}
	return kinds
}
