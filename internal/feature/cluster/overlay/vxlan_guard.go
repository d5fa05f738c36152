package overlay

import (
	"context"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/host/guard"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/tc"
	"nomad-bridge-cni/internal/model"
)

// A VXLAN link unwraps whatever reaches its port, and only the table keeps strangers from that. So the link
// has a guard that outlasts a flush: it drops each packet whose wrapping has not had a pass mark from the table.

var tunnelGuard = guard.Kind{Purpose: 17, Name: "the tc guard of the tunnel", Area: model.InFeatureLinks}

// passMarks marks the outer packets that have come as far as the host. It does so last of all, so that no other
// program's rule overwrites the mark. The inner packet inherits it, and loses it again once it is past the guard.
func (b *builder) passMarks(outer nft.Exprs) {
	b.Hooked("pass_mark", nftables.ChainHookInput, nft.LastOfAll)(outer, nft.SetMark(guard.AdmittedBit, guard.AdmittedBit))
	b.Chain(chainFromTunnel)(nft.SetMark(guard.AdmittedBit, 0))
}

// guardLink does nothing on a kernel that cannot have guards, which doctor reports.
func guardLink(r *run, name string) {
	program := tc.Compile(tc.Drop, tc.Pass.If(tc.Mark(guard.AdmittedBit, guard.AdmittedBit)))
	attach := guard.Attach{Kind: tunnelGuard, Links: []guard.Link{{Name: name, Ingress: program}}}
	sync := attach.Apply
	if r.dryRun {
		sync = attach.Diff
	}
	report := sync(context.Background())
	if !report.Clean() && guard.Possible() {
		r.Add(report)
	}
}
