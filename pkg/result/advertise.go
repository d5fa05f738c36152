package result

import (
	"cmp"
	"net/netip"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"
)

// Addresses returns the addresses of the sandbox interface ifName, IPv4 first.
// Loopback addresses do not count, nor do those of a virtual machine inside.
func Addresses(r *current.Result, ifName string) []netip.Prefix {
	var v4, v6 []netip.Prefix
	keys := keysOf(r)
	for _, ip := range r.IPs {
		if keys[interfaceOf(r, ip)] != (interfaceKey{name: ifName, inSandbox: true}) {
			continue
		}
		addr, ok := netip.AddrFromSlice(ip.Address.IP)
		bits, _ := ip.Address.Mask.Size()
		addr = addr.Unmap()
		switch {
		case !ok || addr.IsLoopback() || addr.IsUnspecified():
		case addr.Is4():
			v4 = append(v4, netip.PrefixFrom(addr, bits))
		default:
			v6 = append(v6, netip.PrefixFrom(addr, bits))
		}
	}
	return append(v4, v6...)
}

// Advertise returns r in a form from which a runtime picks an address of the
// sandbox interface ifName, IPv4 if it has one.
//
// Most runtimes take the first address. Nomad takes the alphabetically first
// sandbox interface that has any, so the addresses of interfaces that sort
// before ifName are left out. So are loopback, and host interfaces that share a
// sandbox interface's name, since go-cni files interfaces by name alone. A
// virtual machine's interfaces keep their addresses, which its runtime reads there.
func Advertise(r *current.Result, ifName string) *current.Result {
	out := &current.Result{CNIVersion: r.CNIVersion, Routes: r.Routes, DNS: r.DNS}
	keys := keysOf(r)
	all := indexInterfaces(r)
	kept := map[interfaceKey]int{}
	for _, i := range r.Interfaces {
		if i == nil || i.Name == "lo" {
			continue
		}
		if _, shadowed := all[interfaceKey{name: i.Name, inSandbox: true}]; i.Sandbox == "" && shadowed {
			continue
		}
		if _, repeated := kept[keys[i]]; !repeated {
			kept[keys[i]] = len(out.Interfaces)
		}
		out.Interfaces = append(out.Interfaces, i)
	}
	for _, ip := range r.IPs {
		owner := keys[interfaceOf(r, ip)]
		at, listed := kept[owner]
		owned := listed && owner.name != ""
		sortsFirst := owner.inSandbox && owner.guest == "" && owner.name < ifName
		if !owned || sortsFirst || ip.Address.IP.IsLoopback() {
			continue
		}
		ip = ip.Copy()
		ip.Interface = new(at)
		out.IPs = append(out.IPs, ip)
	}
	// The addresses of ifName come first, and IPv4 before IPv6.
	rank := func(ip *current.IPConfig) (n int) {
		if owner := interfaceOf(out, ip); owner.Name != ifName {
			n += 2
		}
		if ip.Address.IP.To4() == nil {
			n++
		}
		return n
	}
	slices.SortStableFunc(out.IPs, func(a, b *current.IPConfig) int { return cmp.Compare(rank(a), rank(b)) })
	return out
}
