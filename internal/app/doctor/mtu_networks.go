package doctor

import (
	"cmp"
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// stockMTU is what the stock plugins give a link for which the conflist names no MTU.
const stockMTU = 1500

// checkNetworkMTUs finds networks whose MTU is above that of their way out of the host.
func checkNetworkMTUs(x *survey.Survey) {
	uplink, err := hostnet.Uplink()
	x.Failed("find the uplink", err)
	if x.BuiltIn != nil && uplink != nil && stockMTU > uplink.MTU {
		const fix = `move the mode = "bridge" jobs to a network of this plugin, which takes the uplink's MTU`
		f := mtuTooHigh(stockMTU, survey.Bottleneck{Name: uplink.Name, MTU: uplink.MTU}, fix)
		f.Network = x.BuiltIn.Name
		x.Report(f)
	}
	for _, n := range x.Networks {
		if limit := bottleneckOf(x, n, uplink); limit != nil {
			checkGatewayMTUs(x, n, *limit)
		}
	}
}

// bottleneckOf returns nil if the link that should limit the network's MTU is missing.
func bottleneckOf(x *survey.Survey, n survey.Network, uplink *model.Link) *survey.Bottleneck {
	if way := x.FeatureNarrowestWay(n); way != nil {
		return way
	}
	link := uplink
	if n.Config.MTUFrom != "" {
		link, _ = rtnl.Host.LinkNamed(n.Config.MTUFrom) // If it is missing, the network's plan has a fault.
	}
	if link == nil {
		return nil
	}
	return &survey.Bottleneck{Name: link.Name, MTU: link.MTU}
}

// checkGatewayMTUs looks at each entry whose containers have the host as their gateway.
func checkGatewayMTUs(x *survey.Survey, n survey.Network, limit survey.Bottleneck) {
	const leastIPv6 = 1280
	for _, d := range n.Config.Delegates {
		if d.Link == nil || !d.Link.Gateway {
			continue
		}
		mtu := d.Link.MTU
		fix := fmt.Sprintf(`set "mtu": %d on the %s entry, and restart its allocations`, limit.MTU, d.Type)
		if n.Stock {
			mtu = cmp.Or(mtu, stockMTU)
		} else if mtu == 0 && d.Link.Bridge != "" {
			bridge, _ := rtnl.Host.LinkNamed(d.Link.Bridge) // There is none before the first ADD.
			if bridge == nil {
				continue
			}
			mtu = bridge.MTU
			if hostnet.Ours(bridge) {
				fix = x.CommandOnFiles("init") + " # running allocations keep their MTU until they restart"
			}
		}
		// The plugin never chooses less than IPv6 needs on a network that has it.
		atOurFloor := mtu == leastIPv6 && d.Link.MTU == 0
		if mtu > limit.MTU && !atOurFloor {
			x.ReportIn(n.File, n.Locate(d.Field+".mtu"), mtuTooHigh(mtu, limit, fix))
		}
	}
}

func mtuTooHigh(mtu int, limit survey.Bottleneck, fix string) survey.Finding {
	return survey.Finding{
		Severity: survey.Warning,
		Code:     survey.MTUTooHigh,
		Cause: fmt.Sprintf("the MTU of %d is above the %d of %s, "+
			"so large packets are lost where ICMP is filtered", mtu, limit.MTU, limit.Name),
		Fix: fix,
	}
}
