package registry

import (
	"context"
	"errors"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/journal"
)

// Servers that lack a node's Nomad client may have forgotten it, or may never have heard of it, as after a
// restore or a rebuild. A receipt tells the two apart. It is a variable that a node writes once it has seen
// its client on the servers. Nobody writes it back for another, so servers that have it have had the client too.

// Clients is what Nomad knows of its clients.
type Clients interface {
	NodeIDs(ctx context.Context) (map[string]bool, error)
	KnowsNode(ctx context.Context, id string) (bool, error)
}

// Roll compares the nodes of a network with Nomad's clients. Both come from the same servers, and so from one region.
type Roll struct {
	Registry
	// Leader is answered by the leader, and Nearest by any server, which may lag.
	Leader, Nearest Clients
}

func (r Roll) receiptPath(n topology.Node) string {
	return r.dir() + "clients/" + nomad.Addr(n.Subnets[0].Addr())
}

func receiptOf(n topology.Node) map[string]string {
	return map[string]string{"node": n.ID, "client": n.Client}
}

func (r Roll) hasReceipt(ctx context.Context, store journal.Store, n topology.Node) (bool, error) {
	v, err := store.Read(ctx, r.receiptPath(n))
	return maps.Equal(v.Items, receiptOf(n)), err
}

// Confirm reports whether the servers know this node's client, and leaves a receipt if they do. The leader
// is asked only if that has to be written.
func (r Roll) Confirm(ctx context.Context, self topology.Node) (known bool, err error) {
	known, err = r.Nearest.KnowsNode(ctx, self.Client)
	if !known {
		return false, err
	}
	written, err := r.hasReceipt(ctx, r.anyServer(), self)
	if err != nil || written {
		return written, err
	}
	known, err = r.Leader.KnowsNode(ctx, self.Client)
	if !known {
		return false, err
	}
	_, err = r.Store.Put(ctx, r.receiptPath(self), receiptOf(self))
	return err == nil, err
}

// ReleaseDeparted releases some of the nodes whose clients Nomad has forgotten, and whose agents neither answer
// a roll call nor write meanwhile. If there is no suspect, it makes one request, which any server can answer.
func (r Roll) ReleaseDeparted(ctx context.Context, nodes []topology.Node) (released []topology.Node, err error) {
	listed, err := r.Nearest.NodeIDs(ctx)
	if err != nil {
		return nil, err
	}
	unlisted := slices.DeleteFunc(slices.Clone(nodes), func(n topology.Node) bool { return !nomad.IsNodeID(n.Client) || listed[n.Client] })
	suspects, err := r.forgotten(ctx, r.Nearest, r.anyServer(), unlisted)
	if err != nil || len(suspects) == 0 {
		return nil, err
	}

	// The records are read before the roll call, so that a release fails for a node that writes after that.
	records := Open(r.Registry, nil)
	for _, n := range suspects {
		if err := records.Reread(ctx, r.Store, r.NodePath(n.Subnets[0])); err != nil {
			return nil, err
		}
	}
	silent, err := r.Call(ctx, suspects)
	if err != nil {
		return nil, err
	}
	// The leader has the last word, after the roll call, during which a client may have come back.
	departed, err := r.forgotten(ctx, r.Leader, r.Store, silent)
	if err != nil {
		return nil, err
	}
	return records.releaseClients(ctx, departed)
}

// releaseClients releases the nodes whose records still name the same Nomad clients. It goes on past errors.
func (d *Directory) releaseClients(ctx context.Context, nodes []topology.Node) (released []topology.Node, err error) {
	for _, n := range nodes {
		holder := d.entries[d.NodePath(n.Subnets[0])].holder()
		holds := holder != nil && holder.ID == n.ID
		if holds && holder.Client != n.Client {
			continue
		}
		// Of a node that has been released already, this makes sure that the others have heard.
		releaseErr := d.Release(ctx, n)
		if holds && releaseErr == nil {
			released = append(released, n)
		}
		err = errors.Join(err, releaseErr)
	}
	return released, err
}

// forgotten returns the first few nodes that have a receipt, and whose clients are unknown.
func (r Roll) forgotten(ctx context.Context, clients Clients, store journal.Store, nodes []topology.Node) (found []topology.Node, err error) {
	const most = 50 // The next look finds the rest.
	for _, n := range nodes {
		known, err := clients.KnowsNode(ctx, n.Client)
		if err != nil {
			return nil, err
		}
		if known {
			continue
		}
		// The receipt is read second, so that a restore between the two requests cannot pass for forgetting.
		hasReceipt, err := r.hasReceipt(ctx, store, n)
		if err != nil {
			return nil, err
		}
		if hasReceipt {
			found = append(found, n)
		}
		if len(found) == most {
			break
		}
	}
	return found, nil
}
