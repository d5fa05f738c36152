// Package firewall describes the packet rules that the host should have, as
// data. Its subpackages iptables and nftables make the kernel match.
package firewall

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Mode says whether a Sync changes the kernel or only compares.
type Mode bool

// The two modes.
const (
	Apply  Mode = true
	DryRun Mode = false
)

// Report is what a Sync found.
type Report struct {
	Changes []model.Drift
	// Rewired lists container addresses whose port mappings changed.
	Rewired []netip.Addr
	// Flushed means that shared rules were missing, so any flow may have gone
	// untranslated and stock plugins may have lost rules too.
	Flushed bool
}

// Note adds a change.
func (r *Report) Note(problem model.DriftKind, what string) {
	r.Changes = append(r.Changes, model.Drift{Kind: problem, What: what})
}

// Merge adds everything in o.
func (r *Report) Merge(o Report) {
	r.Changes = append(r.Changes, o.Changes...)
	r.Rewired = append(r.Rewired, o.Rewired...)
	r.Flushed = r.Flushed || o.Flushed
}

// Keeps reports whether an undesired rule of ours for subnet has to stay.
func Keeps(s model.Rules, subnet netip.Prefix) bool {
	for _, segment := range s.Subnets {
		if segment.Prefix == subnet {
			return false
		}
	}
	return subnet.IsValid() && s.Orphaned != nil && s.Orphaned(subnet)
}

// Accommodate widens the masquerading to what o's container needs as well. That
// depends on a container's own routes, and so differs within one subnet.
func Accommodate(s *model.Subnet, o model.Subnet) {
	if s.SNAT == portmap.SNATNone {
		return
	}
	if o.Indirect && o.KeepSourceOn == "" {
		s.Indirect, s.KeepSourceOn = true, ""
	}
	for _, clients := range o.Bypass {
		if !slices.Contains(s.Bypass, clients) {
			s.Bypass = append(slices.Clone(s.Bypass), clients)
		}
	}
	s.Bypass = slices.SortedFunc(slices.Values(s.Bypass), netip.Prefix.Compare)
}
