package topology

import (
	"fmt"
	"slices"
	"strings"
)

// The settings of a running cluster change once every node asks for the same other ones.

// CheckRanges fails unless the ranges are such as a conflist can give.
func (c Cluster) CheckRanges() error {
	hasOneOfEach := len(c.Ranges) == 2 && c.Ranges[0].Subnet.Addr().Is4() && c.Ranges[1].Subnet.Addr().Is6()
	if len(c.Ranges) != 1 && !hasOneOfEach {
		return fmt.Errorf("the ranges %v are not one or one of each family, IPv4 first", c.Ranges)
	}
	for _, r := range c.Ranges {
		isUnicast := r.Subnet == r.Subnet.Masked() && r.Subnet.Addr().IsGlobalUnicast()
		canBeCut := r.NodePrefix > r.Subnet.Bits() && r.NodePrefix <= r.Subnet.Addr().BitLen()-2
		if !isUnicast || !canBeCut {
			return fmt.Errorf("%s is not a range for nodes' subnets", r)
		}
	}
	return nil
}

// Widens reports whether each range is the same as an earlier one or contains it, and is cut alike.
func (c Cluster) Widens(earlier Cluster) bool {
	return slices.EqualFunc(c.Ranges, earlier.Ranges, func(wide, narrow Range) bool {
		contains := wide.Subnet.Bits() <= narrow.Subnet.Bits() && wide.Subnet.Contains(narrow.Subnet.Addr())
		return contains && wide.NodePrefix == narrow.NodePrefix
	})
}

// HasFamiliesOf reports whether containers have addresses of the same families under both settings.
func (c Cluster) HasFamiliesOf(o Cluster) bool {
	return slices.EqualFunc(c.Ranges, o.Ranges, func(a, b Range) bool { return a.Subnet.Addr().Is4() == b.Subnet.Addr().Is4() })
}

// Differences words how a node's settings differ from the cluster's. where says which node that is.
func (c Cluster) Differences(where string, inForce Cluster) string {
	var all []string
	for _, setting := range []struct{ key, asked, inForce string }{
		{"cluster.ranges", fmt.Sprint(c.Ranges), fmt.Sprint(inForce.Ranges)},
		{"cluster.tunnel", string(c.Tunnel), string(inForce.Tunnel)},
		{"cluster.vni", fmt.Sprint(c.VNI), fmt.Sprint(inForce.VNI)},
		{"cluster.port", fmt.Sprint(c.Port), fmt.Sprint(inForce.Port)},
	} {
		if setting.asked != setting.inForce {
			all = append(all, fmt.Sprintf("%s is %.200s %s and %.200s in the cluster", setting.key, setting.asked, where, setting.inForce))
		}
	}
	return strings.Join(all, ", ")
}

// AsksFor reports whether the node has published that it wants these settings.
func (n Node) AsksFor(c Cluster) bool { return n.Wants != nil && n.Wants.Equal(c) }
