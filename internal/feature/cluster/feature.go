package cluster

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// Feature is the cluster network, as the plugin lists it. The agent lists member.Feature, which adds to it.
type Feature struct{}

var (
	_ reconcile.Feature   = Feature{}
	_ reconcile.Localizer = Feature{}
	_ reconcile.Resetter  = Feature{}
	_ survey.Checker      = Feature{}
	_ metrics.Measurer    = Feature{}
)

// Validate implements reconcile.Feature.
func (Feature) Validate(c reconcile.Change) error {
	for _, edit := range reconcile.EditsOf[PutMesh](c.Edits) {
		if edit.ends() {
			continue
		}
		if err := edit.Mesh.Check(); err != nil {
			return cnierr.Config.Wrap(err)
		}
	}
	if err := checkLists(listsIn(c.Edits)); err != nil {
		return err
	}
	return checkSubnetsStillHeld(c)
}

// checkSubnetsStillHeld refuses an ADD if the node has given up its subnets since the ADD made its plan.
func checkSubnetsStillHeld(c reconcile.Change) error {
	rec := reconcile.RecordPut(c.Edits)
	addsToCluster := rec != nil && rec.Phase == model.Adding && isCluster(rec.Network)
	if !addsToCluster {
		return nil
	}
	m := PartOf(c.After).Mesh(rec.Network.Name)
	if m == nil || !m.HasSubnetsOf(rec.Network) {
		return cnierr.Retry.Errorf("network %s: this node's subnet has just changed; try again", rec.Network.Name)
	}
	return nil
}

// checkLists fails if a list is not sound, or if two are for the same subnets. One node may have two
// claims for a while.
func checkLists(lists []topology.PeerContainers) error {
	type claim struct {
		network string
		subnet  netip.Prefix
	}
	seen := map[claim]bool{}
	for _, list := range lists {
		if err := list.Check(); err != nil {
			return cnierr.Config.Errorf("network %s: %w", list.Network, err)
		}
		if seen[claim{list.Network, list.Subnets[0]}] {
			return cnierr.Config.Errorf("network %s: node %q has two lists of containers", list.Network, list.Node)
		}
		seen[claim{list.Network, list.Subnets[0]}] = true
	}
	return nil
}

// Desired implements reconcile.Feature.
func (Feature) Desired(s desired.Snapshot, _ desired.Facts) reconcile.Wants {
	meshes := meshesInForce(s)
	if len(meshes) == 0 && PartOf(s).neverJoined {
		return reconcile.Wants{}
	}
	return reconcile.Wants{
		Close: overlay.Prune(meshes),
		Tables: reconcile.Tables{
			Prefix:  overlay.TablePrefix,
			Want:    overlay.Tables(meshes, slices.Concat(PartOf(s).Lists, ownLists(s)), LocalDirectory(s).Verified),
			Failure: model.Failure{Area: model.InFeatureRules, Networks: networksInForce(s)},
			OnDifferences: func(_ *reconcile.Host, differences []nft.Difference) model.Report {
				return overlay.Describe(differences)
			},
		},
		// A peer that is out of reach is no reason to refuse a container, so its failures name no network.
		Open: overlay.Routes(meshes, PartOf(s).keys),
	}
}

// Reset implements reconcile.Resetter. It deletes all files but the node's ID.
func (Feature) Reset(store ledger.Store, s desired.Snapshot, dryRun bool) (cleared reconcile.Cleared, err error) {
	for _, m := range PartOf(s).Meshes {
		cleared.Changes = append(cleared.Changes, model.Drift{Kind: model.Stale, What: "peers of cluster network " + m.Network})
		cleared.Kept = append(cleared.Kept,
			fmt.Sprintf("the claim on %s in Nomad's variables; `nomad-bridge-agent release` frees it", m.Self.Subnets[0]))
	}
	if dryRun {
		return cleared, nil
	}
	return cleared, FilesIn(store).DeleteMeshes()
}
