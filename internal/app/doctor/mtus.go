// Package mtus finds links that lose large packets.
package doctor

import (
	"cmp"
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// checkNetworkMTUs finds networks whose MTU is above the uplink's.
func checkNetworkMTUs(x *survey.Survey) {
	const stockMTU = 1500
	uplink, err := hostnet.Uplink()
	x.Failed("find the uplink", err)
	tooHigh := func(mtu int, limit *model.Link, fix string) survey.Finding {
		return survey.Finding{Severity: survey.Warning, Code: survey.MTUTooHigh, Fix: fix,
			Cause: fmt.Sprintf("the MTU of %d is above the %d of %s, so large packets are lost where ICMP is filtered", mtu, limit.MTU, limit.Name)}
	}
	if x.BuiltIn != nil && uplink != nil && stockMTU > uplink.MTU {
		f := tooHigh(stockMTU, uplink, `move the mode = "bridge" jobs to a network of this plugin, which takes the uplink's MTU`)
		f.Network = x.BuiltIn.Name
		x.Report(f)
	}
	for _, n := range x.Networks {
		limit := uplink
		if n.Membership != nil {
			limit = &model.Link{LinkID: model.LinkID{Name: "the way to other nodes"}, MTU: n.Membership.ContainerMTU(n.Membership.Self)}
		} else if n.Config.MTUFrom != "" {
			limit, _ = rtnl.Host.LinkNamed(n.Config.MTUFrom) // its absence is the plan's fault
		}
		for _, d := range n.Config.Delegates {
			if limit == nil || d.Link == nil || !d.Link.Gateway {
				continue
			}
			mtu, fix := d.Link.MTU, fmt.Sprintf(`set "mtu": %d on the %s entry, and restart its allocations`, limit.MTU, d.Type)
			if n.Stock {
				mtu = cmp.Or(mtu, stockMTU)
			} else if bridge, _ := rtnl.Host.LinkNamed(d.Link.Bridge); mtu == 0 && d.Link.Bridge != "" && bridge != nil {
				mtu = bridge.MTU
				if hostnet.Ours(bridge) {
					fix = x.CommandOnFiles("init") + " # running allocations keep their MTU until they restart"
				}
			}
			const leastIPv6 = 1280 // we never go below it on a network with IPv6
			if mtu > limit.MTU && (mtu != leastIPv6 || d.Link.MTU != 0) {
				x.ReportIn(n.File, n.Locate(d.Field+".mtu"), tooHigh(mtu, limit, fix))
			}
		}
	}
}

// checkVethMTUs finds pairs whose ends differ in MTU. A veth drops what is too large for
// the receiving end, and tells nobody.
func checkVethMTUs(x *survey.Survey) {
	for _, c := range x.Containers {
		for _, addr := range c.Addrs {
			w, _ := x.WiringOf(c, addr) // CheckContainers reports a lost link
			if w.Peer == nil || w.Peer.MTU == w.Inside.MTU {
				continue
			}
			f := survey.Finding{Severity: survey.Error, Code: survey.MTUMismatch, Network: c.Network, Details: []string{fmt.Sprintf("%s of %s", w.Inside.Name, c)},
				Cause: fmt.Sprintf("the MTU is %d in the container and %d at the host's end of its veth, so ", w.Inside.MTU, w.Peer.MTU),
				Fix:   `set "mtu" on the interface plugin's entry and on no later one, and restart the allocations`}
			// TCP keeps within the lower MTU of its two ends, but neighbours both have the higher.
			if w.Inside.MTU > w.Peer.MTU {
				f.Cause += "its large packets are lost"
			} else {
				f.Severity, f.Cause = survey.Warning, f.Cause+"large UDP packets to it are lost"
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
