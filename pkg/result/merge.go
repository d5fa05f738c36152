// Package result combines the results of CNI plugins and shapes the outcome so
// that a runtime advertises the intended address. No function changes its
// arguments.
package result

import (
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
)

// Merge returns the state of the network after a plugin answered next to a
// prevResult of prev. Either may be nil.
//
// A plugin that carries prev's interfaces and addresses forward has the last
// word. One that starts afresh, as bridge, macvlan and ipvlan do, is added to
// prev. An address of next without a valid interface index is taken to be on
// ifName in sandbox, the interface that the plugin was called for.
func Merge(prev, next *current.Result, ifName, sandbox string) *current.Result {
	out := &current.Result{CNIVersion: current.ImplementedSpecVersion}
	fallback := &current.Interface{Name: ifName, Sandbox: sandbox}
	if prev != nil && !carries(next, prev) {
		absorb(out, prev, fallback)
	}
	if next != nil {
		absorb(out, next, fallback)
	}
	return out
}

func carries(next, prev *current.Result) bool {
	if next == nil || len(next.IPs) == 0 {
		return false
	}
	return len(prev.Interfaces) > 0 && !slices.ContainsFunc(prev.Interfaces, func(i *current.Interface) bool {
		return i != nil && indexOf(next, i) < 0
	})
}

func indexOf(r *current.Result, want *current.Interface) int {
	return slices.IndexFunc(r.Interfaces, func(i *current.Interface) bool {
		return i != nil && i.Name == want.Name && (i.Sandbox == "") == (want.Sandbox == "")
	})
}

// absorb adds to out whatever it lacks of in, and renumbers the addresses.
func absorb(out, in *current.Result, fallback *current.Interface) {
	place := func(i *current.Interface) int {
		if at := indexOf(out, i); at >= 0 {
			return at
		}
		out.Interfaces = append(out.Interfaces, i.Copy())
		return len(out.Interfaces) - 1
	}
	for _, i := range in.Interfaces {
		if i != nil {
			place(i)
		}
	}
	for _, ip := range in.IPs {
		if ip == nil || slices.ContainsFunc(out.IPs, func(o *current.IPConfig) bool { return o.Address.IP.Equal(ip.Address.IP) }) {
			continue
		}
		owner := interfaceOf(in, ip)
		// Some plugins name the container's interface but omit its sandbox.
		if owner == nil || (owner.Sandbox == "" && owner.Name == fallback.Name) {
			owner = fallback
		}
		ip = ip.Copy()
		ip.Interface = new(place(owner))
		out.IPs = append(out.IPs, ip)
	}
	for _, route := range in.Routes {
		if route != nil && !slices.ContainsFunc(out.Routes, func(o *types.Route) bool { return o.String() == route.String() }) {
			out.Routes = append(out.Routes, route.Copy())
		}
	}
	out.DNS.Nameservers = union(out.DNS.Nameservers, in.DNS.Nameservers)
	out.DNS.Search = union(out.DNS.Search, in.DNS.Search)
	out.DNS.Options = union(out.DNS.Options, in.DNS.Options)
	if out.DNS.Domain == "" {
		out.DNS.Domain = in.DNS.Domain
	}
}

// interfaceOf returns the interface that ip points at, or nil.
func interfaceOf(r *current.Result, ip *current.IPConfig) *current.Interface {
	if ip == nil || ip.Interface == nil || *ip.Interface < 0 || *ip.Interface >= len(r.Interfaces) {
		return nil
	}
	return r.Interfaces[*ip.Interface]
}

func union(have, more []string) []string {
	for _, s := range more {
		if !slices.Contains(have, s) {
			have = append(have, s)
		}
	}
	return have
}
