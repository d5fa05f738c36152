package config

import (
	"net/netip"
	"strings"
	"time"
)

// reattachVariable passes a Reattach in the environment. Unlike CNI_ARGS, no job can write to it.
const reattachVariable = "NOMAD_BRIDGE_CNI_REATTACH"

// Reattach describes an ADD that we repeat in the runtime's place, for a container's new namespace.
// Its conflist may be long out of date, so it leaves the stored network, and who may connect, as
// they are.
type Reattach struct {
	// Addrs are those that the container had.
	Addrs []netip.Addr
	// Order is that of the container's earlier record. The new record keeps it, and so takes no port
	// from a container that was started later.
	Order time.Duration
}

// Env returns the entry for the ADD's environment, as NAME=value.
func (r Reattach) Env() string {
	words := []string{r.Order.String()}
	for _, addr := range r.Addrs {
		words = append(words, addr.String())
	}
	return reattachVariable + "=" + strings.Join(words, " ")
}

// ParseReattach reads what Env has written. It returns nil for a call that the runtime makes.
func ParseReattach(getenv func(string) string) *Reattach {
	text := getenv(reattachVariable)
	if text == "" {
		return nil
	}
	r := &Reattach{}
	for word := range strings.FieldsSeq(text) {
		if addr, err := netip.ParseAddr(word); err == nil {
			r.Addrs = append(r.Addrs, addr)
		} else if order, err := time.ParseDuration(word); err == nil {
			r.Order = order
		}
	}
	return r
}
