package doctor

import (
	"context"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model"
)

// runChecks is the list of all checks. Findings of one severity are printed in this order.
func runChecks(ctx context.Context, x *survey.Survey, report *Report) {
	// What the operator has installed.
	checkNomadConfig(x)
	checkConflists(x)
	checkDelegates(ctx, x)
	checkModules(x)

	// Where the host departs from the ledger.
	checkDrift(x)
	x.RunFeatures(ctx, survey.AfterDrift)
	checkAdminChains(x)
	checkLeftovers(x)
	checkRecords(x)
	checkAllocations(ctx, x)

	// What stands in a packet's way. These checks simulate packets, and send none.
	checkForwardingSysctls(x)
	closeFirewalls := x.ReadFirewalls(ctx)
	defer closeFirewalls()
	checkIPTablesVariants(x)
	for _, family := range model.Families {
		checkUnreadableTables(x, family)
		checkDuplicateRules(x, family)
		checkStockRules(x, family)
		checkTranslation(x, family)
		checkForwarding(x, family)
		checkObstacles(x, family)
		checkHostClients(x, family)
		x.Failed("read nftables", x.Firewalls[family].Foreign.Err())
	}
	checkSavedRulesets(x)
	checkNetlinkBuffers(ctx, x)
	checkNeighbourTables(x)
	x.RunFeatures(ctx, survey.AfterFirewalls)

	// Whether the host has room for the networks.
	checkHostSockets(x)
	checkPools(x)
	checkOverlaps(x)
	checkNetworkMTUs(x)
	checkVethMTUs(x)
	checkLinkSpeed(x)
	x.RunFeatures(ctx, survey.AfterHost)

	// What the operator has asked for besides. These come last, since they use the findings above.
	if x.Port != 0 {
		report.Paths = followPort(x)
	}
	if x.Probe {
		report.Probes = probeContainers(ctx, x)
		x.RunFeatures(ctx, survey.AfterProbes)
	}
}
