package reconcile

import (
	"context"
	"errors"
	"reflect"
	"time"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// Edit is one change of the ledger. Its parts take effect together. The zero
// value changes nothing, and only mends the host.
type Edit struct {
	// Network becomes the stored network of its name. The access in force stays.
	Network *model.Network
	// Access gives this network's Access to the stored network of its name, and so
	// to all of its containers.
	Access *model.Network
	// Policies put stored networks, and so all of their containers, under policy files.
	Policies []PolicyChoice
	// Mesh replaces the node's membership of a cluster network, and its peers.
	// Without Self.Subnets, it ends the membership.
	Mesh *model.Mesh
	// Remote replaces the containers of some peers. A list is ignored unless its node is a
	// peer once Mesh has taken effect, and goes when that ends.
	Remote []model.PeerContainers
	// Put replaces an attachment's record. It needs the attachment's lock.
	Put *model.Attachment
	// PortsWritten says that stock portmap has written Put's rules since this
	// process's last transaction.
	PortsWritten bool
	// HostLease stores a host-side link. It needs the network's lock.
	HostLease *model.HostLease
	// Remove returns records in the phase Removing for dead containers that have
	// none. They count in this transaction alone. It is called under the host lock,
	// where it can make sure that their owners have not come back.
	Remove func() []*model.Attachment
	// Discard deletes an attachment's damaged records. It needs the attachment's lock.
	Discard model.Key
	// Disown selects networks to leave to other plugins: they and their records are
	// deleted, and our rules go, while their containers and bridges stay.
	Disown func(model.Network) bool
	// Thorough compares everything, down to each container's veth and routes, and reads
	// every policy file.
	Thorough bool
}

// tx is a transaction. It exists only while the host lock is held.
type tx struct {
	*Host
	Edit
	// digest is nil if there is none.
	digest *ledger.Digest
	// stamp is the ruleset's at the start.
	stamp stamp
	// linksHold says that the shared links are as the digest has them.
	linksHold bool
	// quiet keeps a faulty policy file out of the log.
	quiet bool
}

// Update makes an edit, and makes the host match the ledger.
//
// It fails, with the ledger as it was, if the edit would harm another container.
// It also fails if what the edit itself needs cannot be built, and then takes back
// all but a Put. Trouble with other networks is only reported, in the Outcome.
func (h *Host) Update(ctx context.Context, edit Edit) (*Outcome, error) {
	start := time.Now()
	h.History.Saw(edit.Put)
	out, err := h.transact(ctx, edit)
	if out != nil {
		for _, rival := range out.outranked { // a line may take a rotation, so not under the host lock
			h.History.TookOver(edit.Put, rival.Mapping, rival.Owner)
		}
		if !edit.Thorough && out.mendedFlush(edit) {
			h.History.Repaired(out.Drift, start, out.Err())
		}
		h.restoreDriverRules(ctx, out)
		h.syncZoning(ctx, out, edit.Thorough)
		if edit.Remote != nil {
			err = errors.Join(err, h.finishRemote(edit.Remote, out))
		}
	}
	return out, err
}

func (h *Host) transact(ctx context.Context, edit Edit) (out *Outcome, err error) {
	err = h.locked(ctx, func() error {
		t := h.begin(ctx, edit)
		fastPath := t.updateInPlace
		if edit.Remote != nil || edit.Mesh != nil {
			fastPath = t.updateRemote
		}
		if out, err = fastPath(ctx); out == nil && err == nil {
			out, err = t.updateAll(ctx)
		}
		return err
	})
	if out != nil {
		h.Tolerate("cannot clear stale UDP flows", out.evictFlows(edit.Put))
	}
	return out, err
}

func (h *Host) locked(ctx context.Context, f func() error) error {
	held, err := h.acquire(ctx, h.Store.HostLock(), "the host lock")
	if err != nil {
		return err
	}
	defer h.closeRuleset()
	defer held.Release()
	return f()
}

// edited returns the ledger's contents as the transaction will leave them.
func (t *tx) edited(ctx context.Context, before desired.Snapshot) (desired.Snapshot, error) {
	return t.withPolicies(ctx, before, t.withMesh(t.apply(before, newVacancy(ctx, before).proved)))
}

// updateAll reads every record, and compares every rule.
func (t *tx) updateAll(ctx context.Context) (*Outcome, error) {
	t.Reached("comparing everything")
	contents, err := t.Contents()
	if err != nil {
		return nil, err
	}
	before := contents.Snapshot
	after, err := t.edited(ctx, before)
	if err != nil {
		return nil, err
	}
	if err := t.validate(ctx, before, after); err != nil {
		return nil, err
	}
	// The ledger changes before the kernel does, so whatever a kill interrupts can be
	// finished. Only what is disowned must outlast its rules, or they would be orphans.
	err = t.Store.DeleteDigest()
	if err == nil && t.Disown == nil {
		err = t.deleteOld(before, after)
	}
	if err == nil {
		err = t.storeNew(before, after)
	}
	if err != nil {
		return nil, err
	}
	out := t.converge(ctx, before, after)
	out.newNetwork = t.editsNetwork(before)
	if out.policyErr != nil && !reflect.DeepEqual(before.Domains, after.Domains) {
		return out, errors.Join(cnierr.Host.Wrap(out.policyErr), t.takeBack(ctx, before, after))
	}
	if t.Disown == nil {
		before.Domains = after.Domains // no other failure takes a policy back
	}
	if err = out.errOf(t.Edit); err != nil && (t.Network != nil || t.Access != nil || t.HostLease != nil || t.Disown != nil) {
		return out, errors.Join(err, t.takeBack(ctx, before, after))
	}
	if t.Disown != nil {
		if err := t.deleteOld(before, after); err != nil {
			return out, err
		}
	}
	if t.remember(out); err == nil {
		t.warnOfRivals(ctx, out)
	}
	return out, err
}

// takeBack undoes an edit that the kernel would not follow, so that no network is left
// open, and later calls do not keep trying to build it. A published record stays, for
// its caller to tear down.
func (t *tx) takeBack(ctx context.Context, before, after desired.Snapshot) (err error) {
	restored := before
	if t.Put != nil && t.Put.Phase == model.Adding {
		err = t.Store.Delete(ledger.Pending, t.Put.Key())
	} else if t.Put != nil {
		restored = before.With(t.Put)
	}
	undo := &tx{Host: t.Host}
	err = errors.Join(err, undo.deleteOld(after, restored), undo.storeNew(after, restored))
	if t.Access != nil || ctx.Err() == nil {
		ctx, cancel := t.Cleanup(ctx)
		defer cancel()
		undo.remember(undo.converge(ctx, after, restored))
	}
	return err
}

// Annotate changes what a ready record says besides its needs, such as its
// warnings. It does nothing if there is no such record.
func (h *Host) Annotate(ctx context.Context, key model.Key, change func(*model.Attachment)) error {
	return h.locked(ctx, func() error {
		rec, err := h.Store.Get(ledger.Ready, key)
		if rec == nil {
			return err
		}
		change(rec)
		return h.Store.Put(rec)
	})
}
