package config

import (
	"fmt"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/model"
)

func (n *Network) warnf(format string, args ...any) {
	n.Warnings = append(n.Warnings, fmt.Sprintf(format, args...))
}

// warnOfIdleKeys names each valid key that the rest of the configuration leaves without effect.
func (n *Network) warnOfIdleKeys(r Reader) {
	some := func(match func(Delegate) bool) bool { return slices.ContainsFunc(n.Delegates, match) }
	if n.MTUFrom != "" && !some(func(d Delegate) bool { return (d.Type == TypeBridge || d.Type == TypePTP) && d.Link.MTU == 0 }) {
		n.warnf(`"mtuFrom" has no effect, since there is no bridge or ptp entry without an "mtu" of its own`)
	}
	if n.Ingress == model.IngressOpen && !n.Routed() && some(func(d Delegate) bool { return !d.Stock() }) {
		n.warnf(`"ingress" has no effect, since there is no ptp entry and no bridge with "isGateway"`)
	}
	excepts := func(d Delegate) bool {
		return d.Link != nil && slices.ContainsFunc(model.Families[:], func(family model.Family) bool {
			on, _ := Masquerade{Families: n.Masquerade.Families}.Of(&d, family)
			return on
		})
	}
	if len(n.Masquerade.Except) > 0 && !some(excepts) {
		n.warnf(`"noMasquerade" has no effect, since nothing is masqueraded`)
	}
	// Some runtimes take the capabilities out before they call us.
	if n.Capabilities == nil || !r.Has("delegates") {
		return
	}
	for _, d := range n.Delegates {
		for _, capability := range slices.Sorted(maps.Keys(d.Capabilities)) {
			// doctor has a finding of its own for portMappings.
			if d.Capabilities[capability] && !declares(n.Capabilities, capability) && capability != CapPortMappings && !n.Runtime.Has(capability) {
				n.warnf("%s declares the capability %.60q, which the runtime sends only if the %s entry declares it too", d.Field, capability, PluginName)
			}
		}
	}
}
