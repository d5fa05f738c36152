package doctor

import (
	"context"
	"os"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// checkAllocations finds allocations whose state has changed without any CNI call.
func checkAllocations(ctx context.Context, x *survey.Survey) {
	checkEmptyNamespaces(ctx, x)
	// A connection would start a daemon that systemd activates by its socket.
	if liveness.DockerdRuns() {
		x.Failed("ask Docker about Nomad's containers", checkDockerAllocations(ctx, x))
	}
}

// checkEmptyNamespaces finds allocations whose namespace Nomad made, and no task is in.
func checkEmptyNamespaces(ctx context.Context, x *survey.Survey) {
	records := slices.DeleteFunc(x.Seen.In(model.Attached), func(rec *model.Attachment) bool { return !rec.InNomadsNetns() })
	if len(records) == 0 {
		return
	}
	occupied, err := liveness.ReadOccupancy(ctx)
	if err != nil {
		x.Failed("tell which allocations have a task", err)
		return
	}
	for _, rec := range records {
		netns, err := sandbox.Open(rec.Sandbox.Path)
		if err != nil {
			continue // The namespace has no file any more, so it is a process that keeps it alive.
		}
		if !occupied.Has(netns) {
			reportIdle(x, rec, "ip netns delete ID", ". With --nomad-address, nomad-bridge-agent removes those that are complete")
		}
		netns.Close()
	}
}

// reportIdle takes the command that removes such an allocation, and a sentence to end the fix with.
func reportIdle(x *survey.Survey, rec *model.Attachment, removal, instead string) {
	x.Report(survey.Finding{
		Severity: survey.Warning,
		Code:     survey.AllocationIdle,
		Network:  rec.Network.Name,
		Cause: "allocations hold addresses and ports but run no task; " +
			"Nomad sends no DEL for one that was stopping when its agent restarted",
		Details: []string{rec.String()},
		Fix: "for each ID that `nomad alloc status` shows as complete or no longer knows, run `" + removal + "`; then `" +
			x.CommandOnFiles("gc") + "`" + instead,
	})
}

// checkDockerAllocations finds Docker allocations that run no task, or that have lost their network for good.
func checkDockerAllocations(ctx context.Context, x *survey.Survey) error {
	socket := x.Host.Docker
	if _, err := os.Stat(string(socket)); err != nil {
		return nil //nolint:nilerr // Without its socket, Nomad's Docker daemon is stopped, and cannot be asked.
	}
	allocs, err := socket.Allocations(ctx)
	attached := x.Seen.In(model.Attached)
	for _, alloc := range allocs {
		at := slices.IndexFunc(attached, func(rec *model.Attachment) bool { return rec.ContainerID == alloc.ID })
		switch {
		case !alloc.Paused || canReattach(x, alloc.ID):
		case at >= 0 && alloc.Tasks == 0:
			reportIdle(x, attached[at], "docker rm --force "+docker.PauseContainer("ID"), "")
		case at < 0 && docker.HasCachedAddOf(alloc.ID) && isUnconnected(ctx, socket, alloc.ID):
			x.Report(survey.Finding{
				Severity: survey.Error,
				Code:     survey.AllocationCutOff,
				Cause: "allocation " + alloc.ID + " has no network: a restart of dockerd gave it a new, " +
					"empty namespace, and no record is left to attach it by",
				Fix: "nomad alloc stop " + conflist.Quote(alloc.ID),
			})
		}
	}
	return err
}

// canReattach reports whether `repair` has a record by which it could attach an allocation
// again. If that is needed, checkDrift reports it.
func canReattach(x *survey.Survey, allocID string) bool {
	copies, _, _ := x.Host.Store.All(ledger.Reattaching) // heal.Inspect has reported a failure.
	return slices.ContainsFunc(slices.Concat(x.Seen.Attachments, copies), func(rec *model.Attachment) bool {
		return rec.ContainerID == allocID && liveness.MayBeCutOff(rec)
	})
}

// isUnconnected reports whether an allocation's namespace is known to have no address.
func isUnconnected(ctx context.Context, socket docker.Socket, allocID string) bool {
	path, _ := socket.Netns(ctx, allocID) // The allocation may have stopped since the listing.
	netns, err := sandbox.Open(path)
	if err != nil {
		return false
	}
	defer netns.Close()
	view, err := netns.Inspect()
	return err == nil && !slices.ContainsFunc(view.Addrs, rtnl.Addr.Usable)
}
