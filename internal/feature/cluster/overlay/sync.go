package overlay

import (
	"context"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// Prune returns the syncer that removes each tunnel that no mesh can use as it is. It must run before
// the tables change, or such a tunnel would be left without the rules that guard it.
func Prune(meshes []topology.Mesh) model.Syncer {
	// The peers are left out, so that the fast path does not run this syncer when one joins.
	var memberships pruner
	for _, m := range meshes {
		memberships = append(memberships, m.Membership)
	}
	return memberships
}

type pruner []topology.Membership

func (p pruner) Diff(context.Context) model.Report  { return p.sync(&run{dryRun: true}) }
func (p pruner) Apply(context.Context) model.Report { return p.sync(&run{}) }

func (p pruner) sync(r *run) model.Report {
	for _, t := range transports {
		var users []topology.Membership
		for _, m := range p {
			if TransportOf(m.Tunnel) == t.Transport {
				users = append(users, m)
			}
		}
		t.prune(r, users)
	}
	return r.Report
}

// Routes returns the syncer of the tunnels and of the routes to the peers. It must run after the
// tables have been written.
func Routes(meshes []topology.Mesh, keys Keys) model.Syncer { return router{meshes, keys} }

type router struct {
	meshes []topology.Mesh
	keys   Keys
}

func (s router) Diff(context.Context) model.Report  { return s.sync(&run{dryRun: true}) }
func (s router) Apply(context.Context) model.Report { return s.sync(&run{}) }

// sync has a tunnel know of a peer for as long as a route leads there. Otherwise the kernel would
// try to find the peer by itself.
func (s router) sync(r *run) model.Report {
	var linked []linkedMesh
	detourOf := detours(s.meshes)
	for _, m := range s.meshes {
		linked = append(linked, openLinks(r, linkedMesh{Mesh: m, detour: detourOf[m.Network]}, s.keys))
	}
	syncRoutes(r, linked)
	syncRoutingRules(r, linked)
	for _, m := range linked {
		if m.tunnel.forgetOldPeers != nil {
			m.tunnel.forgetOldPeers()
		}
	}
	return r.Report
}
