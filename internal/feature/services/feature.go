package services

import "nomad-bridge-cni/internal/core/reconcile"

// Feature is service names and addresses, as the plugin lists it. The agent lists serve.Feature, which adds to it.
type Feature struct{ reconcile.Stateless }

var _ reconcile.Feature = Feature{}
