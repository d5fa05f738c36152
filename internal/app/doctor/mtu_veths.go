package doctor

import (
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
)

// checkVethMTUs finds pairs whose ends differ in MTU. A veth drops what is too large for
// the receiving end, and tells nobody.
func checkVethMTUs(x *survey.Survey) {
	for _, c := range x.Containers {
		for _, addr := range c.Addrs {
			w, _ := x.WiringOf(c, addr) // checkRecords reports a lost link.
			if w.Peer == nil || w.Peer.MTU == w.Inside.MTU {
				continue
			}
			f := survey.Finding{
				Severity: survey.Error,
				Code:     survey.MTUMismatch,
				Network:  c.Network,
				Cause:    fmt.Sprintf("the MTU is %d in the container and %d at the host's end of its veth, so ", w.Inside.MTU, w.Peer.MTU),
				Details:  []string{fmt.Sprintf("%s of %s", w.Inside.Name, c)},
				Fix:      `set "mtu" on the interface plugin's entry and on no later one, and restart the allocations`,
			}
			// TCP keeps within the lower MTU of its two ends. That does not help two neighbouring
			// containers, which both have the higher one.
			if w.Inside.MTU > w.Peer.MTU {
				f.Cause += "its large packets are lost"
			} else {
				f.Severity = survey.Warning
				f.Cause += "large UDP packets to it are lost"
			}
			reportAtMTU(x, f, w.Inside.MTU)
		}
	}
}

// reportAtMTU reports a finding at the entry that has set an MTU, if there is one.
func reportAtMTU(x *survey.Survey, f survey.Finding, mtu int) {
	for _, n := range x.Networks {
		for _, d := range n.Config.Delegates {
			if n.Config.Name == f.Network && d.Link == nil && string(d.Entry["mtu"]) == fmt.Sprint(mtu) {
				f.Fix = fmt.Sprintf(`move "mtu" from the %s entry to the interface plugin's, and restart the allocations`, d.Type)
				x.ReportIn(n.File, n.Locate(d.Field+".mtu"), f)
				return
			}
		}
	}
	x.Report(f)
}
