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
	if n.MTUFrom != "" && !slices.ContainsFunc(n.Delegates, Delegate.takesHostMTU) {
		n.warnf(`"mtuFrom" has no effect, since there is no bridge or ptp entry without an "mtu" of its own`)
	}
	if n.Ingress == model.IngressOpen && !n.HasGateway() && !n.AllStock() {
		n.warnf(`"ingress" has no effect, since there is no ptp entry and no bridge with "isGateway"`)
	}
	if len(n.Masquerade.Except) > 0 && !n.masqueradesAnything() {
		n.warnf(`"noMasquerade" has no effect, since nothing is masqueraded`)
	}
	// Some runtimes take our entry's capabilities out before they call us, and the default list is not
	// the operator's to mend.
	if n.Capabilities != nil && r.Has("delegates") {
		n.warnOfUnsentCapabilities()
	}
}

// takesHostMTU reports whether the entry's link gets its MTU from one of the host's.
func (d Delegate) takesHostMTU() bool {
	return d.MakesVeth() && d.Link.MTU == 0
}

// masqueradesAnything reports whether any link would be masqueraded, were it not for noMasquerade.
func (n *Network) masqueradesAnything() bool {
	withoutExceptions := Masquerade{Families: n.Masquerade.Families}
	for i := range n.Delegates {
		d := &n.Delegates[i]
		if d.Link == nil {
			continue
		}
		for _, family := range model.Families {
			if on, _ := withoutExceptions.Of(d, family); on {
				return true
			}
		}
	}
	return false
}

// warnOfUnsentCapabilities names those that a delegate declares and our entry does not.
func (n *Network) warnOfUnsentCapabilities() {
	for _, d := range n.Delegates {
		for _, capability := range slices.Sorted(maps.Keys(d.Capabilities)) {
			if capability == CapPortMappings {
				continue // doctor has a finding of its own for it
			}
			sent := declares(n.Capabilities, capability) || n.Runtime.Has(capability)
			if d.Capabilities[capability] && !sent {
				n.warnf("%s declares the capability %.60q, which the runtime sends only if the %s entry declares it too",
					d.Field, capability, PluginName)
			}
		}
	}
}
