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
	index := indexInterfaces(next)
	return len(prev.Interfaces) > 0 && !slices.ContainsFunc(prev.Interfaces, func(i *current.Interface) bool {
		if i == nil {
			return false
		}
		_, carried := index[keyOf(i)]
		return !carried
	})
}

// interfaceKey identifies an interface across results, whose sandbox paths may differ.
type interfaceKey struct {
	name      string
	inSandbox bool
}

func keyOf(i *current.Interface) interfaceKey { return interfaceKey{i.Name, i.Sandbox != ""} }

// indexInterfaces returns where each of r's interfaces first appears.
func indexInterfaces(r *current.Result) map[interfaceKey]int {
	index := map[interfaceKey]int{}
	for at, i := range slices.Backward(r.Interfaces) {
		if i != nil {
			index[keyOf(i)] = at
		}
	}
	return index
}

// absorb adds to out whatever it lacks of in, and renumbers the addresses.
func absorb(out, in *current.Result, fallback *current.Interface) {
	index := indexInterfaces(out)
	place := func(i *current.Interface) int {
		if _, placed := index[keyOf(i)]; !placed {
			index[keyOf(i)] = len(out.Interfaces)
			out.Interfaces = append(out.Interfaces, i.Copy())
		}
		return index[keyOf(i)]
	}
	for _, i := range in.Interfaces {
		if i != nil {
			place(i)
		}
	}
	for _, ip := range lacking(out.IPs, in.IPs, func(ip *current.IPConfig) string { return ip.Address.IP.String() }) {
		owner := interfaceOf(in, ip)
		// Some plugins name the container's interface but omit its sandbox.
		if owner == nil || (owner.Sandbox == "" && owner.Name == fallback.Name) {
			owner = fallback
		}
		ip = ip.Copy()
		ip.Interface = new(place(owner))
		out.IPs = append(out.IPs, ip)
	}
	for _, route := range lacking(out.Routes, in.Routes, (*types.Route).String) {
		out.Routes = append(out.Routes, route.Copy())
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

// lacking returns the first item of more for each key that have lacks. It skips nils.
func lacking[T any](have, more []*T, key func(*T) string) (items []*T) {
	seen := map[string]bool{}
	for i, item := range slices.Concat(have, more) {
		if item == nil {
			continue
		}
		k := key(item)
		if i >= len(have) && !seen[k] {
			items = append(items, item)
		}
		seen[k] = true
	}
	return items
}

// union returns both lists in order, without repeats.
func union(have, more []string) []string {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Concat(have, more), func(s string) bool {
		repeated := seen[s]
		seen[s] = true
		return repeated
	})
}
