package result

import (
	"path/filepath"
	"slices"
	"strconv"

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

// carries reports whether next has addresses, and all of prev's interfaces.
func carries(next, prev *current.Result) bool {
	if next == nil || len(next.IPs) == 0 {
		return false
	}
	index := indexInterfaces(next)
	for _, key := range keysOf(prev) {
		if _, carried := index[key]; !carried {
			return false
		}
	}
	return len(prev.Interfaces) > 0
}

// interfaceKey identifies an interface across results, whose sandbox paths may differ.
type interfaceKey struct {
	name      string
	inSandbox bool
	// guest is the ID of the virtual machine that has the interface, if one does.
	guest string
}

// keysOf returns the key of each of r's interfaces. Beside the path of a namespace, a
// sandbox that is no path is a virtual machine, which may reuse any name and address.
func keysOf(r *current.Result) map[*current.Interface]interfaceKey {
	namespace := func(i *current.Interface) bool { return i != nil && filepath.IsAbs(i.Sandbox) }
	nested := slices.ContainsFunc(r.Interfaces, namespace)
	keys := map[*current.Interface]interfaceKey{}
	for _, i := range r.Interfaces {
		if i == nil {
			continue
		}
		key := interfaceKey{name: i.Name, inSandbox: i.Sandbox != ""}
		if nested && !namespace(i) {
			key.guest = i.Sandbox
		}
		keys[i] = key
	}
	return keys
}

// indexInterfaces returns where each of r's interfaces first appears.
func indexInterfaces(r *current.Result) map[interfaceKey]int {
	keys := keysOf(r)
	index := map[interfaceKey]int{}
	for at, i := range slices.Backward(r.Interfaces) {
		if i != nil {
			index[keys[i]] = at
		}
	}
	return index
}

// absorb adds to out whatever it lacks of in, and renumbers the addresses.
func absorb(out, in *current.Result, fallback *current.Interface) {
	keys := keysOf(in)
	index := indexInterfaces(out)
	keys[fallback] = interfaceKey{name: fallback.Name, inSandbox: fallback.Sandbox != ""}
	place := func(i *current.Interface) int {
		if _, placed := index[keys[i]]; !placed {
			index[keys[i]] = len(out.Interfaces)
			out.Interfaces = append(out.Interfaces, i.Copy())
		}
		return index[keys[i]]
	}
	for _, i := range in.Interfaces {
		if i != nil {
			place(i)
		}
	}
	earlier := map[string]bool{}
	for _, ip := range out.IPs {
		earlier[ip.Address.IP.String()] = true
	}
	var ips []*current.IPConfig
	for _, ip := range in.IPs {
		owner := interfaceOf(in, ip)
		if ip == nil || (earlier[ip.Address.IP.String()] && keys[owner].guest == "") {
			continue
		}
		// Some plugins name the container's interface but omit its sandbox.
		if owner == nil || (owner.Sandbox == "" && owner.Name == fallback.Name) {
			owner = fallback
		}
		ip = ip.Copy()
		ip.Interface = new(place(owner))
		ips = append(ips, ip)
	}
	// One plugin may give the same address to several interfaces.
	addrAndInterface := func(ip *current.IPConfig) string { return ip.Address.IP.String() + " " + strconv.Itoa(*ip.Interface) }
	out.IPs = append(out.IPs, lacking(out.IPs, ips, addrAndInterface)...)
	for _, route := range lacking(out.Routes, in.Routes, (*types.Route).String) {
		out.Routes = append(out.Routes, route.Copy())
	}
	absorbDNS(out, in)
}

func absorbDNS(out, in *current.Result) {
	out.DNS.Nameservers = union(out.DNS.Nameservers, in.DNS.Nameservers)
	out.DNS.Search = union(out.DNS.Search, in.DNS.Search)
	out.DNS.Options = union(out.DNS.Options, in.DNS.Options)
	if out.DNS.Domain == "" {
		out.DNS.Domain = in.DNS.Domain
	}
}

// interfaceOf returns the interface that ip points at, or nil.
func interfaceOf(r *current.Result, ip *current.IPConfig) *current.Interface {
	if ip == nil || ip.Interface == nil {
		return nil
	}
	at := *ip.Interface
	if at < 0 || at >= len(r.Interfaces) {
		return nil
	}
	return r.Interfaces[at]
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
