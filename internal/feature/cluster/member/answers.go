package member

import (
	"context"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/remote"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// Answers implements answer.Giver.
func (Feature) Answers(duty.Agent) []inquiry.Responder {
	present := func(context.Context) (struct{}, error) { return struct{}{}, nil }
	return []inquiry.Responder{inquiry.Respond(remote.PresenceQuestion, present)}
}

// OwnRecords implements answer.RecordHolder.
func (Feature) OwnRecords(store ledger.Store) (paths []string) {
	memberships, _ := cluster.FilesIn(store).Memberships() // The member reports a damaged one.
	for _, m := range memberships {
		if len(m.Self.Subnets) > 0 {
			paths = append(paths, registry.Registry{Network: m.Network}.NodePath(m.Self.Subnets[0]))
		}
	}
	return paths
}

// PolicyVariables returns the variable of each network whose policy comes from one, for the policy's feature.
func (Feature) PolicyVariables(where conflist.Locations) map[string]string {
	files, _ := where.Conflists() // The agent and doctor report the faulty ones.
	networks, _ := cluster.FindNetworks(files, where)
	variables := map[string]string{}
	for _, n := range networks {
		if variable := cluster.SettingsOf(n.Network).PolicyVariable; variable != "" {
			variables[n.Name] = variable
		}
	}
	return variables
}
