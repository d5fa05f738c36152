package policy

import (
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/survey"

	"nomad-bridge-cni/internal/core/reconcile"
)

// Feature is the network policy, as the main functions list it.
type Feature struct {
	// CensusTaker is nil in the plugin, which runs the agent's program for a census.
	CensusTaker CensusTaker
}

// Its part in a transaction.
var (
	_ reconcile.Feature       = Feature{}
	_ reconcile.Follower      = Feature{}
	_ reconcile.NetworkKeeper = Feature{}
	_ reconcile.Observer      = Feature{}
	_ reconcile.PlanChecker   = Feature{}
	_ reconcile.Editor        = Feature{}
	_ reconcile.Preparer      = Feature{}
	_ reconcile.Admitter      = Feature{}
	_ reconcile.AddrReleaser  = Feature{}
	_ reconcile.Resetter      = Feature{}
	_ reconcile.DriftKinder   = Feature{}
)

// Its part in the commands and the agent.
var (
	_ hostcommand.PluginCommander = Feature{}
	_ survey.Checker              = Feature{}
	_ metrics.Measurer            = Feature{}
	_ duty.Bringer                = Feature{}
	_ duty.InputWatcher           = Feature{}
)
