package nomadconfig

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
)

// Advertise is the block that says at which addresses others reach the agent. Each value is an
// address or a host name with an optional port, or a go-sockaddr template that is not expanded.
type Advertise struct{ HTTP, RPC, Serf string }

// Values returns those that are set. HTTP comes first, since a client uses no other.
func (a Advertise) Values() []string {
	return slices.DeleteFunc([]string{a.HTTP, a.RPC, a.Serf}, func(value string) bool { return value == "" })
}

// AdvertisedAddr returns the address in one of the values. It is not valid for a name or a template.
func AdvertisedAddr(value string) netip.Addr {
	value = strings.TrimSpace(value)
	withPort, _ := netip.ParseAddrPort(value)
	alone, _ := netip.ParseAddr(strings.Trim(value, "[]"))
	return cmp.Or(withPort.Addr(), alone).Unmap()
}

func (a Advertise) overriddenBy(later Advertise) Advertise {
	return Advertise{HTTP: cmp.Or(later.HTTP, a.HTTP), RPC: cmp.Or(later.RPC, a.RPC), Serf: cmp.Or(later.Serf, a.Serf)}
}

func readAdvertise(top block) (a Advertise, err error) {
	blocks, err := top.blocks("advertise")
	for _, b := range blocks {
		err = cmp.Or(err, b.decode("http", "a string", &a.HTTP))
		err = cmp.Or(err, b.decode("rpc", "a string", &a.RPC))
		err = cmp.Or(err, b.decode("serf", "a string", &a.Serf))
	}
	return a, err
}
