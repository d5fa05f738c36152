package services

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/model"
)

// Metrics implements metrics.Measurer. Every node has all of the cluster's services, so a series for each would
// be repeated on all of them. They are counted by namespace.
func (Feature) Metrics(_ context.Context, h *reconcile.Host, _ *heal.Inspection, networks []model.Network) ([]*metrics.Family, error) {
	if !slices.ContainsFunc(networks, func(n model.Network) bool { return n.Virtual != nil }) {
		return nil, nil
	}
	services := metrics.NewGauge("services", "Services, by whether they have an address and a ready instance.")
	instances := metrics.NewGauge("service_instances", "Instances of services, by their state.")
	err := FilesIn(h.Store).Each(func(s catalog.Service) {
		services.Add(1, "nomad_namespace", s.Namespace, "state", conditionOf(s))
		for _, i := range s.Instances {
			instances.Add(1, "nomad_namespace", s.Namespace, "state", string(i.State))
		}
		if s.Omitted > 0 {
			instances.Add(float64(s.Omitted), "nomad_namespace", s.Namespace, "state", "over-limit")
		}
	})
	return []*metrics.Family{services, instances}, err
}

func conditionOf(s catalog.Service) string {
	isReady := func(i catalog.Instance) bool { return i.State.TakesTraffic() && i.Obstacle() == "" }
	switch {
	case !s.GoneSince.IsZero():
		return "gone"
	case len(s.Addrs) == 0:
		return "no-address"
	case !slices.ContainsFunc(s.Instances, isReady):
		return "not-ready"
	}
	return "ready"
}
