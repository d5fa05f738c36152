package doctor

import (
	"cmp"
	"context"
	"os"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/cnicache"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/docker"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/reattach"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sandbox"
)

// checkAllocations looks for what happens to an allocation with no CNI call.
func (x *exam) checkAllocations(ctx context.Context) {
	x.checkEmptyNamespaces(ctx)
	// A connection would start a daemon that systemd activates by its socket.
	if liveness.DockerdRuns() {
		x.failed("ask Docker about Nomad's containers", x.checkDockerAllocations(ctx))
	}
}

// checkEmptyNamespaces finds allocations whose namespace Nomad made, and no task is in.
func (x *exam) checkEmptyNamespaces(ctx context.Context) {
	records := slices.DeleteFunc(x.seen.In(model.Attached), func(rec *model.Attachment) bool { return !rec.InNomadsNetns() })
	if len(records) == 0 {
		return
	}
	occupied, err := liveness.ReadOccupancy(ctx)
	if x.failed("tell which allocations have a task", err); err != nil {
		return
	}
	for _, rec := range records {
		if netns, err := sandbox.Open(rec.Sandbox.Path); err == nil { // else only a process holds it
			if !occupied.Has(netns) {
				x.reportIdle(rec, "ip netns delete ID", ". With --nomad-address, nomad-bridge-agent removes those that are complete")
			}
			netns.Close()
		}
	}
}

func (x *exam) reportIdle(rec *model.Attachment, removal, instead string) {
	x.report(Finding{Severity: Warning, Code: AllocationIdle, Network: rec.Network.Name, Details: []string{rec.String()},
		Cause: "allocations hold addresses and ports but run no task; Nomad sends no DEL for one that was stopping when its agent restarted",
		Fix:   "for each ID that `nomad alloc status` shows as complete or no longer knows, run `" + removal + "`; then `" + x.commandOnFiles("gc") + "`" + instead})
}

func (x *exam) checkDockerAllocations(ctx context.Context) error {
	socket := x.host.Docker
	if _, err := os.Stat(string(socket)); err != nil {
		return nil //nolint:nilerr // no daemon listens, so the namespaces are those of a stopped one
	}
	allocs, err := socket.Allocations(ctx)
	attached := x.seen.In(model.Attached)
	for _, alloc := range allocs {
		at := slices.IndexFunc(attached, func(rec *model.Attachment) bool { return rec.ContainerID == alloc.ID })
		switch {
		case !alloc.Paused || x.canReattach(alloc.ID):
		case at >= 0 && alloc.Tasks == 0:
			x.reportIdle(attached[at], "docker rm --force "+docker.PauseContainer("ID"), "")
		case at < 0 && cnicache.HasContainer(alloc.ID) && isUnconnected(ctx, socket, alloc.ID):
			x.report(Finding{Severity: Error, Code: AllocationCutOff,
				Cause: "allocation " + alloc.ID + " has no network: a restart of dockerd gave it a new, empty namespace, and no record is left to attach it by",
				Fix:   "nomad alloc stop " + conflist.Quote(alloc.ID)})
		}
	}
	return err
}

// DockerSocketUsage describes the flag whose value DockerSocket takes.
const DockerSocketUsage = "ask Docker at this `PATH` (default the endpoint in " + DefaultNomadConfig + ", else DOCKER_HOST, else " + string(docker.DefaultSocket) + ")"

// DockerSocket returns the one that the operator has named, or else the one that Nomad's
// Docker driver uses. nomadConfig is as in Input.
func DockerSocket(named, nomadConfig string) docker.Socket {
	if named != "" {
		return docker.Socket(strings.TrimPrefix(named, "unix://"))
	}
	x := exam{Input: Input{NomadConfig: nomadConfig}}
	for _, endpoint := range []string{x.nomadSetting("endpoint"), os.Getenv("DOCKER_HOST")} {
		if path, local := strings.CutPrefix(endpoint, "unix://"); local {
			return cmp.Or(docker.Socket(path), docker.DefaultSocket)
		}
	}
	return docker.DefaultSocket
}

// canReattach reports whether `repair` has what it needs of an allocation, and so has
// its own word on it.
func (x *exam) canReattach(allocID string) bool {
	copies, _, _ := x.host.Store.All(ledger.Reattaching) // repair.Inspect has reported a failure
	return slices.ContainsFunc(slices.Concat(x.seen.Attachments, copies), func(rec *model.Attachment) bool {
		return rec.ContainerID == allocID && reattach.Suspect(rec)
	})
}

// isUnconnected reports whether an allocation's namespace is known to have no address.
func isUnconnected(ctx context.Context, socket docker.Socket, allocID string) bool {
	path, _ := socket.Netns(ctx, allocID) // it may have stopped since the listing
	netns, err := sandbox.Open(path)
	if err != nil {
		return false
	}
	defer netns.Close()
	view, err := netns.Inspect()
	return err == nil && !slices.ContainsFunc(view.Addrs, rtnl.Addr.Usable)
}
